"""`swap_linear` and the factorization that it uses."""

import copy

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lagkernels import models
from lagkernels.nn import LagLayer, swap_linear
from lagkernels.nn.lag_balancing import LagFactors, balance_factors, compute_amplification
from lagkernels.nn.lag_factorization import MAX_AMPLIFICATION
from lagkernels.ops.lag.reference import lag_matrix


def find_lag_layer_names(model):
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, LagLayer)]


def create_lag_matrix(H, L):
    """The factors are signed, and some are close to 0."""
    k, alpha, beta = torch.randn(2 * (H + L) - 1, dtype=torch.float64).split([H + L - 1, H, L])
    return lag_matrix(k, L, alpha, beta)


def fit_lag_layer(matrix):
    dense = nn.Linear(*matrix.T.shape, dtype=matrix.dtype)
    dense.weight.data = matrix
    return swap_linear(nn.Sequential(dense), "0")[0]


def test_swap_replaces_only_matching_names():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2)))
    model = nn.ModuleDict({"blocks": blocks, "head": nn.Linear(4, 2), "head2": nn.Linear(4, 2)})
    assert find_lag_layer_names(swap_linear(model, "head")) == ["head"]
    assert find_lag_layer_names(swap_linear(model, "blocks.*.1")) == [
        "blocks.0.1",
        "blocks.1.1",
        "head",
    ]


@pytest.mark.parametrize(("device", "fit"), [("cpu", False), ("cpu", True), ("meta", True)])
def test_swap_preserves_bias_device_dtype_and_modes(device, fit):
    first = nn.Linear(7, 5, device=device, dtype=torch.bfloat16).eval()
    first.weight.requires_grad_(False)
    model = swap_linear(nn.Sequential(first, nn.Linear(5, 3, False)), "*", fit=fit, backend="cpu")
    assert model[0].bias is first.bias
    assert model[1].bias is None
    assert (model[0].k.device.type, model[0].k.dtype) == (device, torch.bfloat16)
    assert [(m.training, m.weight.requires_grad) for m in model] == [(False, False), (True, True)]
    assert first.bias.requires_grad
    assert model[0].backend == "cpu"


def test_swap_preserves_layer_sharing():
    layer = nn.Linear(4, 4)
    model = swap_linear(nn.Sequential(layer, layer, nn.Sequential(layer)), "1")
    assert find_lag_layer_names(model) == ["0", "1", "2.0"]
    assert model[0] is model[1] is model[2][0]


@pytest.mark.parametrize(
    ("build_model", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
        (lambda: models.TStruct(16, 5, 3, patch=4, width=8), (20, 16, 3)),
        (lambda: models.TStruct(16, 5, 3, patch=4, width=8, depth=2), (2, 16, 3)),
        (lambda: models.TimeMixer(16, 5, 3, scales=2, depth=1, width=4), (2, 16, 3)),
    ],
    ids=["attention", "folded", "tstruct", "timemixer"],
)
def test_swap_preserves_output_of_modules_reading_weight(build_model, shape):
    dense, x = build_model().double().eval(), torch.randn(shape, dtype=torch.float64)
    linears = {name: m for name, m in dense.named_modules() if isinstance(m, nn.Linear)}
    for layer in linears.values():
        layer.weight.data = create_lag_matrix(*layer.weight.shape) / 3
    model = swap_linear(copy.deepcopy(dense), "*", fit=True)
    assert find_lag_layer_names(model) == list(linears)
    with torch.no_grad():
        assert_close(model(x), dense(x))
    model.train()(x).square().sum().backward()
    assert all(p.grad is not None for p in model.parameters())


@settings(max_examples=25)
@given(H=st.integers(1, 40), L=st.integers(1, 40), band=st.sampled_from([0, 1, 5, 40]))
def test_fit_recovers_exact_matrix(H, L, band):
    matrix = create_lag_matrix(H, L).tril(band).triu(-band)
    assert_close(fit_lag_layer(matrix).weight, matrix)


def test_fit_recovers_zero_rows_and_columns():
    matrix = create_lag_matrix(40, 30)
    matrix[::7], matrix[:, 3::8] = 0, 0
    assert_close(fit_lag_layer(matrix).weight, matrix)
    layer = fit_lag_layer(0 * matrix)
    layer(torch.ones(30, dtype=torch.float64)).sum().backward()
    assert not layer.weight.any()
    assert layer.k.grad.all()


def test_fit_error_is_below_noise_norm():
    for _ in range(5):
        noise = 0.3 * torch.randn(48, 64, dtype=torch.float64)
        matrix = create_lag_matrix(48, 64) + noise
        assert torch.dist(fit_lag_layer(matrix).weight, matrix) < noise.norm()


def test_fit_bounds_factors_of_random_matrix():
    for _ in range(5):
        assert max(p.abs().max() for p in fit_lag_layer(torch.randn(64, 64)).parameters()) < 10


def get_amplification(layer):
    factors = (p.detach().double() for p in (layer.k, layer.alpha, layer.beta))
    return compute_amplification(LagFactors(*factors))


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("damping", [1, 0.9])
def test_fit_recovers_exponential_smoothing_with_low_amplification(damping):
    matrix = 0.3 * 0.7 ** torch.arange(191.0, -1, -1) * damping ** torch.arange(96.0)[:, None]
    layer, x = fit_lag_layer(matrix), torch.randn(16, 192)
    assert get_amplification(layer) < 1
    assert compute_relative_error(layer(x) - layer.bias, x.double() @ matrix.double().T) < 1e-5
    # Adam's first step moves every parameter by the learning rate.
    for parameter in layer.parameters():
        parameter.data += 1e-4 * torch.randn_like(parameter).sign()
    assert compute_relative_error(layer.weight, matrix) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("filter_std", [1, 5, 20])
def test_fit_bounds_amplification_of_gaussian_filter(filter_std, dtype):
    offsets = 2 * torch.arange(96.0)[:, None] - torch.arange(192.0)
    matrix = torch.exp(-((offsets / filter_std) ** 2) / 2)
    layer = fit_lag_layer(matrix.to(dtype)).float()
    assert get_amplification(layer) < 1.01 * MAX_AMPLIFICATION
    assert compute_relative_error(layer.weight, matrix) < 0.9
    x = torch.randn(16, 192)
    assert compute_relative_error(layer(x) - layer.bias, x @ layer.weight.T) < 1e-5


@settings(max_examples=25)
@given(H=st.integers(1, 30), L=st.integers(1, 30), log_std=st.sampled_from([0, 3, 30]))
def test_fit_bounds_amplification_at_any_dynamic_range(H, L, log_std):
    matrix = torch.randn(H, L).double() * (log_std * torch.randn(H, L).double()).exp()
    layer = fit_lag_layer(matrix)
    assert get_amplification(layer) <= MAX_AMPLIFICATION
    assert compute_relative_error(layer.weight, matrix) < 1


@settings(max_examples=25)
@given(H=st.integers(2, 30), L=st.integers(2, 30), rate=st.floats(-2, 2))
def test_balance_factors_removes_exponential_growth(H, L, rate):
    k, alpha, beta = torch.randn(2 * (H + L) - 1, dtype=torch.float64).split([H + L - 1, H, L])
    growth = (rate * torch.arange(H + L - 1).double()).exp()
    unbalanced = LagFactors(k / growth * growth[L - 1], alpha * growth[:H], beta / growth[:L])
    balanced = balance_factors(unbalanced)
    assert_close(lag_matrix(balanced.k, L, *balanced[1:]), lag_matrix(k, L, alpha, beta))
    assert compute_amplification(balanced) <= 1.001 * compute_amplification(
        LagFactors(k, alpha, beta)
    )


def test_swap_leaves_model_unchanged_on_overflow():
    model = nn.Sequential(nn.Linear(64, 64, dtype=torch.float16))
    model[0].weight.data = 6e4 * torch.randn(64, 64).sign().half()
    with pytest.raises(ValueError, match=r"the fit of 0 overflows torch\.float16"):
        swap_linear(model, "0")
    assert not find_lag_layer_names(model)


def test_swap_logs_relative_error(caplog):
    matrix = torch.randn(16, 16)
    error = compute_relative_error(fit_lag_layer(matrix).weight, matrix)
    assert caplog.messages == [f"swap_linear fitted 0 with a relative weight error of {error:.2g}"]


def test_swapped_model_loads_after_same_swap(tmp_path):
    def build_model(fit):
        return swap_linear(nn.TransformerEncoderLayer(8, 2, 16), "linear*", fit=fit).eval()

    model, loaded, x = build_model(fit=True), build_model(fit=False), torch.randn(5, 2, 8)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(loaded, tmp_path / "model.safetensors")
    assert torch.equal(loaded(x), model(x))


class DoublingLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("hed", "'hed' matches no nn.Linear inside the model, which has a, head, override, nan"),
        ("[ah]*", "head shares its weight"),
        ("[ao]*", "override is a DoublingLinear"),
        ("[an]*", "nan has no finite weight"),
    ],
)
def test_swap_leaves_model_unchanged_on_invalid_layer(pattern, message):
    layers = {"a": nn.Linear(4, 4), "head": nn.Linear(4, 4), "override": DoublingLinear(4, 4)}
    model = nn.ModuleDict(layers | {"nan": nn.Linear(4, 4), "embedding": nn.Embedding(4, 4)})
    model.head.weight = model.embedding.weight
    model.nan.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=message):
        swap_linear(model, pattern, fit=True)
    assert not find_lag_layer_names(model)
