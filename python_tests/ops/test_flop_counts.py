"""`FlopCounterMode` counts a fused op like its dense form."""

import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lagkernels import basis_mix, causal_conv, lag_linear, lag_maps, models, ridge_solve
from lagkernels.ops.adaptation import ADAPTATION_OP
from lagkernels.ops.common import dispatch
from lagkernels.ops.common.flop_counts import FLOP_FORMULAS
from lagkernels.ops.linear import fused_linear
from python_tests.ops import test_encoder

CASES = {
    "lag_linear": (lag_linear, [(2, 3, 7), (11,), (5,), (7,), (5,)]),
    "lag_linear-channels": (lag_linear, [(2, 3, 7), (3, 11)]),
    "lag_maps": (partial(lag_maps, activation="gelu"), [(6, 3, 7), (4, 3, 11)]),
    "lag_maps-channels": (lag_maps, [(6, 2, 3, 7), (2, 4, 3, 11)]),
    "basis_mix": (basis_mix, [(2, 3, 4), (4, 5, 5), (2, 3, 5, 6)]),
    "fused_linear": (fused_linear, [(2, 3, 7), (5, 7), (5,)]),
    "adaptation": (
        lambda *tensors, backend=None: ADAPTATION_OP(tensors, (), backend),
        [(2, 3, 13), (3, 4), (4, 2, 5)],
    ),
}


def count_flops(function, *arguments, **keywords):
    """Return the FLOP counts of the forward and the backward pass."""
    with FlopCounterMode(display=False) as counter:
        output = function(*arguments, **keywords)
        forward_count = counter.get_total_flops()
        if output.requires_grad:
            output.sum().backward()
    return forward_count, counter.get_total_flops() - forward_count


def test_every_op_has_a_formula():
    assert {op.name for op in dispatch._ops} == FLOP_FORMULAS.keys()


@pytest.mark.parametrize(("function", "shapes"), CASES.values(), ids=CASES)
def test_op_count_equals_reference_for_every_set_of_gradients(function, shapes):
    for needs in itertools.product([False, True], repeat=len(shapes)):
        tensors = [torch.randn(s, requires_grad=n) for s, n in zip(shapes, needs, strict=True)]
        expected = count_flops(function, *tensors, backend="reference")
        assert count_flops(function, *tensors) == expected, needs
        assert expected[0] > 0


def test_conv_count_is_one_product_per_tap_and_gradient():
    x, k = torch.randn(2, 3, 7, requires_grad=True), torch.randn(3, 4, requires_grad=True)
    forward_count = count_flops(causal_conv, x, k, backend="reference")[0]
    assert count_flops(causal_conv, x, k) == (forward_count, 2 * forward_count)


def test_encoder_count_equals_reference():
    tensors = test_encoder.create_arguments((2, 3, 4, 5), 6)
    actual, expected = (
        count_flops(test_encoder.bind_seeded_op(backend), **tensors)
        for backend in (None, "reference")
    )
    assert actual == expected
    assert all(actual)


def test_ridge_count_is_cholesky_plus_triangular_solves():
    gram, rhs = torch.eye(6).repeat(2, 1, 1).requires_grad_(), torch.randn(2, 6, 5)
    system_count, solve_count = 2 * 3, 2 * 6 * 6 * 5
    expected = system_count * (6**3 // 3 + solve_count), system_count * 2 * solve_count
    assert count_flops(ridge_solve, gram, rhs, torch.ones(3)) == expected


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in models.MODELS
        if "backend" in models.get_option_types(name) and name != "dlinear"
    ],
)
def test_model_count_equals_reference(name):
    x = torch.randn(4, 96, 3)
    actual, expected = (
        count_flops(models.build(name, 96, 24, 3, backend=backend), x)
        for backend in (None, "reference")
    )
    assert actual == expected
    assert all(actual)


def test_formulas_register_lazily_in_the_first_counter():
    code = """
import sys, torch
from lagkernels.nn import LagLayer
layer, x = LagLayer(7, 5), torch.ones(3, 7)
layer(x)
print({"onnx", "sympy", "torch._dynamo", "torch.onnx", "triton"} & set(sys.modules) or None)
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    layer(x).sum().backward()
print(counter.get_total_flops())
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["None", str(2 * (2 * 3 * 7 * 5))]
