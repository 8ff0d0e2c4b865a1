"""Tests specific to the ridge solve: its routes and its failures."""

import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.linalg import LinAlgError
from torch.profiler import profile

from lagkernels import reference, ridge_solve
from python_tests.support.cases import (
    BACKEND_TARGETS,
    create_ridge_case,
    get_kernel_targets,
    parametrize_cases,
    use_thread_count,
)
from python_tests.support.oracle import (
    TOLERANCES,
    assert_close,
    assert_matches,
    assert_same_bits,
    copy_to_float64,
    run_forward_backward,
)

CASE = create_ridge_case(29, 4, 3, own_alphas=True, rows=12)
parametrize_kernels = pytest.mark.parametrize("target", get_kernel_targets(CASE))
parametrize_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def solve_on_target(target, *tensors, **options):
    return ridge_solve(
        *(t.to(target.device) for t in tensors), backend=target.backend, **options
    ).cpu()


def test_reference_matches_ridge_regression():
    x, y = torch.randn(40, 7).double(), torch.randn(40, 3).double()
    alphas = torch.tensor([0.0, 2.5]).double()
    for alpha, weights in zip(alphas, reference.ridge_solve(x.T @ x, x.T @ y, alphas), strict=True):
        stacked = (
            torch.cat([x, alpha.sqrt() * torch.eye(7).double()]),
            torch.cat([y, torch.zeros(7, 3)]),
        )
        assert_close(weights, torch.linalg.lstsq(*stacked).solution)


@parametrize_kernels
def test_gradients_match_finite_differences(target):
    tensors = create_ridge_case(5, 2, 2).create_arguments(torch.float64, target.device, rows=2)
    assert torch.autograd.gradcheck(target.bind_op(CASE), tuple(tensors.values()), fast_mode=True)


@parametrize_kernels
@settings(max_examples=25)
@given(
    sizes=st.tuples(st.integers(1, 110), st.integers(1, 110), st.integers(1, 3)),
    rows=st.integers(1, 6),
    has_own_alphas=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_kernel_matches_the_reference_on_random_sizes(target, sizes, rows, has_own_alphas, dtype):
    case = create_ridge_case(*sizes, own_alphas=has_own_alphas, rows=rows)
    tensors = case.create_arguments(dtype, target.device)
    # The gradient of an alpha is the inner product -<Z, W>. For an independent `grad` its terms
    # cancel and its condition number is unbounded, so `grad` takes the signs of W.
    weights = case.oracle(**copy_to_float64(tensors)).detach()
    grad = weights * (0.5 + torch.rand_like(weights))
    assert_matches(target.bind_op(case), case.oracle, tensors, grad)


@parametrize_kernels
def test_alpha_gradient_error_is_bounded_by_its_terms_when_they_cancel(target):
    case = create_ridge_case(60, 40, 1, rows=1)
    tensors = case.create_arguments(device=target.device)
    gram, rhs, alphas = (t.detach() for t in copy_to_float64(tensors).values())
    weights = reference.ridge_solve(gram, rhs, alphas)
    # The gradient of alpha is <grad, derivative>; make `grad` orthogonal to that derivative.
    derivative = -reference.ridge_solve(gram, weights[:, 0], alphas)
    grad = torch.randn_like(weights)
    grad = (grad - derivative * (grad * derivative).sum() / derivative.square().sum()).float()
    terms = grad * derivative
    actual = run_forward_backward(target.bind_op(case), tensors, grad)[0]["alphas"].cpu()
    assert abs(actual - terms.sum()) <= TOLERANCES[torch.float32] * terms.norm()


@parametrize_kernels
@pytest.mark.parametrize("sizes", [(0, 2, 2), (3, 0, 2), (3, 2, 0)], ids=str)
def test_op_accepts_empty_features_targets_or_penalties(target, sizes):
    features, targets, penalties = sizes
    tensors = torch.eye(features)[None], torch.ones(1, features, targets), torch.ones(penalties)
    output = solve_on_target(target, *(t.requires_grad_() for t in tensors))
    assert output.shape == (1, penalties, features, targets)
    for gradient, t in zip(torch.autograd.grad(output.sum(), tensors), tensors, strict=True):
        assert torch.equal(gradient, torch.zeros_like(t))


@parametrize_dtypes
@pytest.mark.parametrize("thread_count", [2, 3])
def test_cooperative_solve_equals_per_thread_solve(dtype, thread_count):
    case = create_ridge_case(301, 170, 3, rows=1)
    tensors = case.create_arguments(dtype)
    grad = torch.randn(1, 3, 301, 170)
    with use_thread_count(thread_count):
        expected = assert_matches(
            lambda **t: case.op(**t, backend="cpu:blocked"), case.oracle, tensors, grad
        )
        for backend in "cpu:together", None:
            actual, _ = run_forward_backward(
                lambda b=backend, **t: case.op(**t, backend=b), tensors, grad
            )
            assert_same_bits(actual, expected)


@parametrize_kernels
@pytest.mark.parametrize(("dtype", "condition"), [(torch.float32, 1e5), (torch.float64, 1e13)])
def test_ill_conditioned_system_has_a_small_residual(target, dtype, condition):
    basis = torch.linalg.qr(torch.randn(9, 60, 60).double()).Q
    spectrum = torch.logspace(0, -math.log10(condition), 60).double()
    gram, rhs = (basis * spectrum @ basis.mT).to(dtype), torch.randn(9, 60, 2, dtype=dtype)
    weights = solve_on_target(target, gram, rhs, torch.zeros(1, dtype=dtype))[:, 0].double()
    residual = gram.double() @ weights - rhs
    assert residual.norm() <= 2 * torch.finfo(dtype).eps * weights.norm()


@parametrize_kernels
def test_features_in_very_different_units_are_not_singular(target):
    gram, rhs, _ = CASE.create_arguments(grad=False).values()
    units, alphas = 2.0 ** torch.randint(-40, 40, (29, 1)), torch.zeros(1)
    scaled = solve_on_target(target, units * gram * units.T, units * rhs, alphas)
    assert_close(scaled * units, solve_on_target(target, gram, rhs, alphas))


def create_setter(name, index, value):
    return lambda tensors: tensors[name][1, 2].__setitem__(index, value)


def duplicate_feature(tensors):
    gram = tensors["gram"][1, 2]
    gram[20] = gram[3]
    gram[:, 20] = gram[:, 3]
    tensors["alphas"][1, 2, 1] = 0


def zero_system(tensors):
    tensors["gram"][1, 2] = tensors["alphas"][1, 2, 1] = 0


@parametrize_kernels
@parametrize_dtypes
@pytest.mark.parametrize(
    ("invalidate", "failing_alphas", "cause"),
    [
        (duplicate_feature, [1], "is not positive definite"),
        (zero_system, [1], "is not positive definite"),
        (create_setter("alphas", 2, -0.9), [2], "is not positive definite"),
        (create_setter("gram", (28, 28), -5), [0, 1, 2], "is not positive definite"),
        (create_setter("gram", (0, 28), math.nan), [0, 1, 2], "gram contains NaN"),
        (create_setter("gram", (28, 0), math.nan), [0, 1, 2], "gram contains NaN"),
        (create_setter("gram", (28, 28), math.inf), [0, 1, 2], "gram contains NaN or infinity"),
        (create_setter("alphas", 1, math.nan), [1], "alpha is NaN"),
        (create_setter("alphas", 1, math.inf), [1], "alpha is NaN or infinite"),
        (create_setter("rhs", 28, math.nan), [0, 1, 2], "rhs contains NaN"),
    ],
)
def test_failed_system_raises_or_returns_nan(target, dtype, invalidate, failing_alphas, cause):
    tensors = {
        n: t.unflatten(0, (3, 4)) for n, t in CASE.create_arguments(dtype, grad=False).items()
    }
    expected = solve_on_target(target, *tensors.values())
    invalidate(tensors)
    location = re.escape(f"batch index (1, 2), alpha index {failing_alphas[0]}:")
    with pytest.raises(
        LinAlgError, match=f"{location}.* {cause}.*{len(failing_alphas)} of 36 systems"
    ):
        solve_on_target(target, *tensors.values())
    output = solve_on_target(target, *tensors.values(), check=False)
    assert output[1, 2, failing_alphas].isnan().all()
    assert output.isfinite().flatten(-2).all(-1).sum() == 36 - len(failing_alphas)
    output[1, 2] = expected[1, 2]
    assert torch.equal(output, expected)


@parametrize_kernels
def test_one_infinite_target_or_an_overflow_raises(target):
    gram, rhs, alphas = torch.eye(30), torch.ones(30, 30), torch.zeros(1)
    rhs[29, 29] = 1e30
    with pytest.raises(LinAlgError, match=r"failed at alpha index 0: .* overflows"):
        solve_on_target(target, gram * 1e-20, rhs, alphas)
    rhs[29, 29] = math.inf
    with pytest.raises(LinAlgError, match="failed at alpha index 0: rhs contains"):
        solve_on_target(target, gram, rhs, alphas)


@parametrize_kernels
@parametrize_dtypes
@pytest.mark.parametrize("features", [2, 9, 70])
def test_rank_deficient_system_fails_despite_rounding(target, dtype, features):
    """About half of these have positive pivots, and LAPACK factors them without an error."""
    x = torch.randn(60, features - 1, features, dtype=dtype)
    output = solve_on_target(
        target, x.mT @ x, x.mT[..., :1], torch.tensor([0, 0.01], dtype=dtype), check=False
    )
    assert output[:, 0].isnan().all()
    assert output[:, 1].isfinite().all()


@parametrize_kernels
def test_large_mean_raises_in_float32(target):
    x = (5000 + torch.randn(2000).double()).unfold(0, 24, 1)
    tensors = x.T @ x, x.T @ x[:, -1:], torch.ones(1).double()
    assert solve_on_target(target, *tensors)[0, -1] > 0.99
    with pytest.raises(LinAlgError, match="float64 may help"):
        solve_on_target(target, *(t.float() for t in tensors))


@parametrize_kernels
def test_failed_system_affects_only_its_own_gradients(target):
    tensors = CASE.create_arguments(device=target.device)
    tensors["gram"].data[5] *= -9
    for name, value in run_forward_backward(target.bind_op(CASE, check=False), tensors)[0].items():
        assert value.isnan().flatten(1).any(1).tolist() == [row == 5 for row in range(12)], name


class SolverModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, gram, rhs, alphas):
        return self.function(gram, rhs, alphas)


@parametrize_cases([CASE], BACKEND_TARGETS)
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, _: torch.compile(SolverModule(f), fullgraph=True, backend="aot_eager"),
        lambda f, valid_tensors: torch.export.export(SolverModule(f), valid_tensors).module(),
        lambda f, _: torch.vmap(f),
        lambda f, _: torch.func.grad(lambda *tensors: f(*tensors).sum()),
    ],
    ids=["compile", "export", "vmap", "grad"],
)
def test_failed_system_raises_under_each_transform(case, target, transform):
    torch.compiler.reset()
    gram, rhs, alphas = valid_tensors = tuple(
        case.create_arguments(device=target.device, grad=False).values()
    )
    function = transform(target.bind_op(case), valid_tensors)
    assert function(*valid_tensors).isfinite().all()
    alphas[7, 2] = -9
    with pytest.raises(LinAlgError, match="batch index 7, alpha index 2"):
        function(gram, rhs, alphas)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4,), (4, 1), (1,)], "gram has shape [4]; expected [..., F, F]"),
        ([(4, 5), (4, 1), (1,)], "gram has shape [4, 5]; expected [..., F, F]"),
        ([(4, 4), (4,), (1,)], "rhs has shape [4]; expected [4, H]"),
        ([(2, 4, 4), (4, 1), (1,)], "rhs has shape [4, 1]; expected [2, 4, H]"),
        ([(4, 4), (4, 1), ()], "alphas has shape []; expected [A], for"),
        ([(2, 4, 4), (2, 4, 1), (3, 1)], "alphas has shape [3, 1]; expected [A] or [2, A]"),
    ],
)
def test_ridge_solve_rejects_invalid_shapes(shapes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ridge_solve(*map(torch.ones, shapes))


def test_factors_are_saved_only_for_a_gradient():
    def measure_extra_bytes(grad):
        tensors = CASE.create_arguments(grad=grad)
        with profile(profile_memory=True) as profiler:
            output = ridge_solve(**tensors)
        return sum(max(e.self_cpu_memory_usage, 0) for e in profiler.events()) - output.nbytes

    assert measure_extra_bytes(grad=False) == 0
    assert measure_extra_bytes(grad=True) == 4 * 36 * (29 * 30 // 2 + 29 * 4)
