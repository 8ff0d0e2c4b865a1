"""The registered ops, which exported graphs store by name and schema, and the route tables."""

import importlib.util
import inspect

import pytest
import torch

import lagkernels
import lagkernels.models  # registers the internal ops
from lagkernels.ops.common import dispatch
from python_tests.support.cases import TYPICAL_CASES

# Never change these: graphs that users have exported would no longer load.
ARGUMENTS = {
    "adaptation": "Tensor projected, Tensor weights, Tensor up",
    "conv": "Tensor x, Tensor k, Tensor? bias",
    "encoder": "Tensor x, Tensor prior, Tensor bases, Tensor? embedding_weight, "
    "Tensor? embedding_bias, Tensor router_input_weight, Tensor? router_input_bias, "
    "Tensor router_output_weight, Tensor? router_output_bias, Tensor projection_weight, "
    "Tensor? projection_bias, Tensor widen_weight, Tensor? widen_bias, Tensor narrow_weight, "
    "Tensor? narrow_bias, Tensor? seed, bool has_mixer_residual, float embedding_dropout_p, "
    "float mixer_dropout_p, float mlp_dropout_p",
    "lag": "Tensor x, Tensor k, Tensor? alpha, Tensor? beta, Tensor? bias, bool mapped, "
    "str? activation",
    "linear": "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? seed, "
    "str? activation, float dropout_p",
    "mix": "Tensor values, Tensor logits, Tensor bases, Tensor? seed, float dropout_p",
    "ridge": "Tensor gram, Tensor rhs, Tensor alphas, bool check",
}


def get_schema(name):
    return str(getattr(torch.ops.lagkernels, name).default._schema).removeprefix("lagkernels::")


@pytest.mark.parametrize(("name", "arguments"), ARGUMENTS.items(), ids=ARGUMENTS)
def test_schemas_are_unchanged(name, arguments):
    assert get_schema(name) == f"{name}({arguments}, str? backend, bool save) -> (Tensor, Tensor)"
    assert get_schema(f"{name}_backward") == (
        f"{name}_backward(Tensor grad, Tensor? saved, bool[] needs, {arguments}, str? backend) "
        "-> Tensor[]"
    )


def test_ridge_check_schema_is_unchanged():
    assert get_schema("ridge_check") == "ridge_check(Tensor causes) -> Tensor"


def test_schema_table_lists_every_op():
    assert {op.name for op in dispatch._ops} == ARGUMENTS.keys()


def test_route_tables_name_existing_modules():
    for op in dispatch._ops:
        for route, module_name in op.route_modules.items():
            assert importlib.util.find_spec(module_name), route


@pytest.mark.parametrize("case", TYPICAL_CASES, ids=lambda case: case.name)
def test_cached_call_skips_validation_in_both_passes(case, monkeypatch):
    tensors = case.create_arguments()
    case.op(**tensors)
    for name in "_dispatch_call", "get_cache_entry":
        monkeypatch.delattr(dispatch.Op, name)
    case.op(**tensors).sum().backward()
    assert all(t.grad is not None for t in tensors.values())


@pytest.mark.parametrize(
    "name", ["basis_mix", "causal_conv", "lag_linear", "lag_maps", "ridge_solve"]
)
def test_docstring_describes_every_parameter(name):
    function = getattr(lagkernels, name)
    for parameter in inspect.signature(function).parameters:
        assert f"\n    {parameter}: " in inspect.getdoc(function)
