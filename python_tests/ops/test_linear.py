"""The fused linear layer, which only the models use."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from lagkernels.ops.linear import fused_linear
from python_tests.support.cases import KERNEL_TARGETS, create_linear_case, use_thread_count
from python_tests.support.oracle import assert_matches

parametrize_kernels = pytest.mark.parametrize("target", KERNEL_TARGETS[1:-1])


def create_arguments(rows, input_size, output_size, dtype=torch.float32):
    return create_linear_case(
        input_size, output_size, optional=("bias", "residual")
    ).create_arguments(dtype, rows=rows)


def bind_seeded_op(backend, **options):
    def run_op(**tensors):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            return fused_linear(**tensors, **options, backend=backend)

    return run_op


@parametrize_kernels
@settings(max_examples=80)
@given(
    rows=st.integers(0, 300),
    input_size=st.integers(1, 300),
    output_size=st.integers(1, 300),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    omitted_names=st.sets(st.sampled_from(["bias", "residual"])),
    frozen_names=st.sets(st.sampled_from(["x", "weight", "bias", "residual"])),
    activation=st.sampled_from([None, "gelu"]),
    dropout_p=st.sampled_from([0.0, 0.3]),
)
def test_kernel_matches_the_reference_on_random_calls(
    target, rows, input_size, output_size, dtype, omitted_names, frozen_names, **options
):
    torch.manual_seed(0)
    tensors = {
        name: t.requires_grad_(name not in frozen_names)
        for name, t in create_arguments(rows, input_size, output_size, dtype).items()
        if name not in omitted_names
    }
    assert_matches(
        bind_seeded_op(target.backend, **options), bind_seeded_op("reference", **options), tensors
    )


@parametrize_kernels
def test_kernel_accepts_many_rows_and_strided_arguments(target):
    tensors = create_arguments(20_000, 24, 40)
    tensors = {n: t.detach().t().contiguous().t().requires_grad_() for n, t in tensors.items()}
    options = {"activation": "gelu", "dropout_p": 0.1}
    grad = torch.randn(40).expand(20_000, -1)
    assert_matches(
        bind_seeded_op(target.backend, **options),
        bind_seeded_op("reference", **options),
        tensors,
        grad,
    )


@parametrize_kernels
@pytest.mark.parametrize(("rows", "input_size"), [(7, 1024), (32, 528), (7, 531), (230, 650)])
def test_kernel_matches_the_reference_on_wide_inputs(target, rows, input_size):
    options = {"activation": "gelu", "dropout_p": 0.1}
    with use_thread_count(2):
        assert_matches(
            bind_seeded_op(target.backend, **options),
            bind_seeded_op("reference", **options),
            create_arguments(rows, input_size, 29),
        )


def test_registered_op_passes_opcheck():
    arguments = *create_arguments(5, 3, 4).values(), torch.tensor(7), "gelu", 0.3, None, True
    check_results = torch.library.opcheck(torch.ops.lagkernels.linear.default, arguments)
    assert set(check_results.values()) == {"SUCCESS"}


def test_half_precision_uses_torch_ops():
    tensors = create_arguments(50, 30, 20, torch.bfloat16)
    assert_matches(
        bind_seeded_op(None, activation="gelu"),
        bind_seeded_op("reference", activation="gelu"),
        tensors,
    )


def test_traced_graph_rejects_half_precision():
    traced = make_fx(lambda x, weight: fused_linear(x, weight))(
        torch.zeros(2, 3), torch.zeros(4, 3)
    )
    with pytest.raises(RuntimeError, match="trace it again"):
        traced(torch.zeros(2, 3).half(), torch.zeros(4, 3).half())


def test_error_names_the_invalid_shape():
    with pytest.raises(ValueError, match=r"residual has shape \[4\]; expected \[5, 4\]"):
        fused_linear(**{**create_arguments(5, 3, 4), "residual": torch.zeros(4)})
