"""Tests specific to the mixer. contract/ has the tests that all ops share."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lagkernels import basis_mix, reference
from python_tests.support.cases import BACKEND_TARGETS, KERNEL_TARGETS, create_mix_case
from python_tests.support.oracle import assert_close, assert_matches, copy_to_float64

parametrize_kernels = pytest.mark.parametrize("target", KERNEL_TARGETS)
parametrize_backends = pytest.mark.parametrize("target", BACKEND_TARGETS)


def test_reference_matches_the_formula():
    values, logits, bases = (
        create_mix_case(3, 4, 2).create_arguments(torch.float64, rows=1).values()
    )
    weights = logits[0].exp() / logits[0].exp().sum()
    scores = sum(weight * basis for weight, basis in zip(weights, bases, strict=True)).exp()
    expected = scores / scores.sum(1, keepdim=True) @ values[0]
    assert_close(reference.basis_mix(logits, bases, values)[0], expected)


@pytest.mark.parametrize("target", KERNEL_TARGETS[1:-1])
@settings(max_examples=60)
@given(
    bases=st.integers(1, 40),
    patches=st.integers(1, 70),
    width=st.integers(0, 300),
    dropout_p=st.sampled_from([0.0, 0.25]),
    rows=st.integers(8, 40),
)
def test_kernel_matches_the_reference_on_random_shapes(target, **sizes):
    torch.manual_seed(0)
    case = create_mix_case(**sizes)
    assert_matches(target.bind_op(case), case.oracle, case.create_arguments())


@parametrize_backends
def test_op_supports_more_than_64_patches(target):
    case = create_mix_case(4, 300, 9, dropout_p=0.1, rows=6)
    tensors = case.create_arguments(device=target.device)
    if target.backend == "triton":
        with pytest.raises(RuntimeError, match="N is 300, and its kernel takes at most 64"):
            target.bind_op(case)(**tensors)
        assert_matches(case.op, case.oracle, tensors)
    else:
        assert_matches(target.bind_op(case), case.oracle, tensors)


@parametrize_kernels
@pytest.mark.parametrize("extreme_score", [-math.inf, -1e4, 1e4])
@pytest.mark.parametrize("argument_name", ["logits", "bases"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
def test_extreme_scores_give_finite_weights(target, extreme_score, argument_name):
    case = create_mix_case(3, 5, 4, rows=2)
    tensors = case.create_arguments(device=target.device, grad=False)
    tensors[argument_name][..., 1 : None if extreme_score < 0 else 2] = extreme_score
    assert_close(target.bind_op(case)(**tensors), case.oracle(**copy_to_float64(tensors)))


@parametrize_kernels
@pytest.mark.parametrize("argument_name", ["logits", "bases"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_score_propagates(target, argument_name):
    case = create_mix_case(3, 5, 4, rows=2)
    tensors = case.create_arguments(device=target.device, grad=False)
    tensors[argument_name].view(-1)[1] = math.nan
    assert torch.equal(target.bind_op(case)(**tensors).isnan(), case.oracle(**tensors).isnan())


def draw_masks(target, p, rows=6, patches=16):
    """With equal scores and the identity for values, the output is the mask."""
    zeros = functools.partial(torch.zeros, device=target.device)
    values = torch.eye(patches, device=target.device).expand(rows, -1, -1)
    logits, bases = zeros(rows, 1), zeros(1, patches, patches)
    return patches * basis_mix(logits, bases, values, dropout_p=p, backend=target.backend).cpu()


@parametrize_kernels
def test_seed_determines_the_mask_on_every_backend(target):
    torch.manual_seed(1)
    first, second = draw_masks(target, 0.5), draw_masks(target, 0.5)
    torch.manual_seed(1)
    assert torch.equal(draw_masks(target, 0.5), first)
    torch.manual_seed(1)
    assert torch.equal(draw_masks(type(target)("reference", target.device), 0.5), first)
    assert not torch.equal(first, second)


@parametrize_backends
def test_no_dropout_draws_nothing_and_full_dropout_keeps_nothing(target):
    state = torch.get_rng_state()
    assert draw_masks(target, 0).eq(1).all()
    assert torch.equal(torch.get_rng_state(), state)
    assert draw_masks(target, 1).eq(0).all()


@pytest.mark.parametrize("p", [0.05, 0.3, 0.9])
def test_masks_are_unbiased_and_uncorrelated(p):
    (target,) = BACKEND_TARGETS[1].values
    calls = torch.stack([draw_masks(target, p, rows=1000) for _ in range(4)])
    assert_close(calls.unique(), torch.tensor([0, 1 / (1 - p)]))
    noise = (calls.ne(0).double() - (1 - p)) / (p * (1 - p)) ** 0.5
    limit = 4.5 / noise.numel() ** 0.5  # standard errors
    assert noise.mean().abs() < limit
    assert noise.mean((0, 1)).abs().max() < 16 * limit  # no index is biased
    for axis in range(4):  # between calls, rows, targets and sources
        for shift in 1, 3:
            assert (noise * noise.roll(shift, axis)).mean().abs() < limit


@parametrize_backends
@pytest.mark.parametrize("create_graph", [False, True], ids=["backward", "double backward"])
def test_derivatives_use_the_forward_mask(target, create_graph):
    tensors = create_mix_case(3, 8, 8, rows=4).create_arguments(device=target.device)
    values = tensors["values"] = torch.eye(8, device=target.device).repeat(4, 1, 1).requires_grad_()
    output = basis_mix(**tensors, dropout_p=0.5, backend=target.backend)
    torch.manual_seed(99)  # the mask must not be drawn again
    grad = torch.randn_like(output).requires_grad_()
    (dvalues,) = torch.autograd.grad(output, values, grad, create_graph=create_graph)
    matrix = output.detach()
    assert 0.3 < matrix.eq(0).double().mean() < 0.7
    assert_close(dvalues, matrix.mT @ grad)
    if create_graph:
        second = torch.randn_like(dvalues)
        assert_close(torch.autograd.grad(dvalues, grad, second)[0], matrix @ second)


@pytest.mark.triton
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graph_replay_draws_a_new_mask():
    tensors = create_mix_case(2, 16, 64).create_arguments(device="cuda", grad=False)
    basis_mix(**tensors, dropout_p=0.5)  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = basis_mix(**tensors, dropout_p=0.5)
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not torch.equal(output, first)


def test_compiled_call_draws_a_new_mask_each_time():
    tensors = create_mix_case(2, 8, 8).create_arguments()
    compiled = torch.compile(basis_mix, fullgraph=True, backend="aot_eager")
    assert not torch.equal(compiled(**tensors, dropout_p=0.5), compiled(**tensors, dropout_p=0.5))


@parametrize_kernels
def test_forward_saves_no_mixing_matrix(target):
    if target.backend == "reference":
        pytest.skip("the reference saves its mixing matrices")
    tensors, saved = create_mix_case(2, 32, 1).create_arguments(device=target.device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        basis_mix(**tensors, dropout_p=0.5, backend=target.backend)
    assert sum(t.numel() for t in saved) == sum(t.numel() for t in tensors.values()) + 1


@pytest.mark.parametrize(
    ("logits", "bases", "values", "message"),
    [
        ([2, 3], [3, 4, 5], [2, 4, 6], r"bases has shape \[3, 4, 5\]; expected \[K, N, N\]"),
        ([2, 0], [0, 4, 4], [2, 4, 6], "K and N at least 1"),
        ([2, 3], [3, 4, 4], [2, 5, 6], r"values has shape \[2, 5, 6\]; .* \[..., 4, D\]"),
        ([1, 3], [3, 4, 4], [2, 4, 6], r"logits has shape \[1, 3\]; expected \[2, 3\]"),
    ],
)
def test_basis_mix_rejects_invalid_shapes(logits, bases, values, message):
    with pytest.raises(ValueError, match=message):
        basis_mix(torch.zeros(logits), torch.zeros(bases), torch.zeros(values))


@pytest.mark.parametrize("p", [-0.1, 1.5, math.nan, "0.1"])
def test_basis_mix_rejects_invalid_probability(p):
    with pytest.raises(ValueError, match=r"dropout_p is .*; expected a number from 0 to 1"):
        basis_mix(**create_mix_case(1, 1, 1).create_arguments(), dropout_p=p)


parametrize_cpu_kernels = pytest.mark.parametrize(
    "target", [k for k in KERNEL_TARGETS if k.id.startswith("cpu")]
)


@parametrize_cpu_kernels
def test_nan_logit_affects_only_its_row_with_wide_patches(target):
    case = create_mix_case(3, 5, 64, rows=5)
    tensors = case.create_arguments()
    tensors["logits"].data[1, 0] = math.nan
    target.bind_op(case)(**tensors).sum().backward()
    assert tensors["logits"].grad.isnan().any(1).tolist() == [False, True, False, False, False]


@parametrize_cpu_kernels
def test_long_sum_of_equal_terms_meets_the_error_bound(target):
    case = create_mix_case(3, 4, 1, rows=2)
    tensors = case.create_arguments(grad=False)
    tensors["values"] = tensors["values"].repeat(1, 1, 2**17)
    tensors["logits"].requires_grad_()
    assert_matches(target.bind_op(case), case.oracle, tensors, torch.ones(2, 4, 2**17))
