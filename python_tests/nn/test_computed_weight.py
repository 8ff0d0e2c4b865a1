"""`LagLayer.weight` rejects every write, and reads as an ordinary tensor."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lagkernels import reference
from lagkernels.nn import LagLayer, LagMaps, swap_linear

WRITES = {
    "zeros_": nn.init.zeros_,
    "xavier_uniform_": nn.init.xavier_uniform_,
    "orthogonal_": nn.init.orthogonal_,
    "data.zero_": lambda weight: weight.data.zero_(),
    "data =": lambda weight: setattr(weight, "data", torch.zeros(weight.shape)),
    "index": lambda weight: weight.__setitem__(0, 1),
    "view": lambda weight: weight.detach().mT[1:].unbind()[0].mul_(2),
    "out": lambda weight: torch.zeros(weight.shape, out=weight),
    "foreach": lambda weight: torch._foreach_mul_([weight], 2),
    "inplace": lambda weight: nn.functional.relu(weight, inplace=True),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_weight_rejects_writes_and_names_the_parameters(write, mode):
    for layer in LagLayer(6, 4), LagMaps(6, 4, 2, 3):
        with mode(), pytest.raises(RuntimeError, match="computed from k, alpha and beta"):
            write(layer.weight)


def save_and_load(tensor):
    torch.save(tensor, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()))


def copy_into_linear(weight):
    linear = nn.Linear(6, 4)
    with torch.no_grad():
        return linear.weight.copy_(weight)


def assign_to_data(weight):
    linear = nn.Linear(6, 4)
    linear.weight.data = weight.data
    return linear.weight


COPIES = {
    "clone": torch.clone,
    "tolist": lambda weight: torch.tensor(weight.tolist()),
    "numpy": lambda weight: torch.tensor(np.asarray(weight.detach())),
    "deepcopy": copy.deepcopy,
    "save": save_and_load,
    "copy_": copy_into_linear,
    "data =": assign_to_data,
    "Parameter": nn.Parameter,
}


@pytest.mark.parametrize("copy_weight", COPIES.values(), ids=COPIES)
def test_weight_copy_is_equal_and_writable(copy_weight):
    layer = LagLayer(6, 4)
    expected, actual = reference.lag_matrix(layer.k, 6), copy_weight(layer.weight)
    with torch.no_grad():
        actual.mul_(2)
    assert_close(actual, 2 * expected)


def test_weight_element_formats_as_number():
    weight = LagLayer(6, 4).weight
    assert f"{weight[0, 0]:.3f}" == f"{weight[0, 0].item():.3f}"


def test_weight_propagates_gradients():
    layer, x = LagLayer(6, 4, bias=False), torch.randn(3, 6)
    actual, expected = (
        torch.autograd.grad(y.square().sum(), list(layer.parameters()))
        for y in (x @ layer.weight.T, layer(x))
    )
    assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_partly_swapped_encoder_supports_nested_tensors():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    swap_linear(encoder.eval(), "layers.1.*", fit=False)
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert_close(encoder(x, src_key_padding_mask=padding)[~padding], expected[~padding])


def test_module_reading_weight_compiles_and_exports():
    attention, x = swap_linear(nn.MultiheadAttention(8, 2), "out_proj"), torch.randn(5, 2, 8)
    expected = attention(x, x, x)
    assert_close(torch.compile(attention, fullgraph=True, backend="eager")(x, x, x), expected)
    assert_close(torch.export.export(attention, (x, x, x)).module()(x, x, x), expected)
