import copy
import math
from collections import Counter
from unittest import mock

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lagkernels import _native, models
from lagkernels.data import Windows, generated, split_windows
from lagkernels.models.seasonal_naive import create_seasonal_naive
from lagkernels.training import Noise, Recipe, evaluate, fork_seeded_rng, recipe_for, score, train
from lagkernels.training.solvers.gradient.optimizer import Adam
from lagkernels.training.solvers.gradient.step import TrainingStep

TABLE = generated(600, 3)
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def run_evaluation(table=TABLE, model="lagnet", epochs=2, learning_rate=1e-3, **options):
    recipe = Recipe(epochs=epochs, learning_rate=learning_rate, batch_size=32)
    return evaluate(table, model, 12, lookback=48, recipe=recipe, **{"device": "cpu"} | options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", [name for name in models.MODELS if name != "seasonal-naive"])
def test_every_model_beats_the_seasonal_naive_forecast(model, device):
    table = generated(2000, 3)
    *_, test_windows = split_windows(table, "70/10/20", 48, 12)
    if model == "theta":  # it has no lags, so it needs several cycles of history
        result, _ = evaluate(table, model, 12, device=device)
    elif not models.get_model_spec(model).supports_adam:
        result, _ = evaluate(table, model, 12, lookback=48, device=device)
    else:
        result, _ = run_evaluation(table, model, epochs=5, learning_rate=1e-2, device=device)
    assert result.mse < 0.7 * score(create_seasonal_naive(12, 24), test_windows).mse


@pytest.fixture
def kernel_calls(monkeypatch, fresh_dispatcher):
    """Counts the calls of the native CPU kernels by method name."""
    counts = Counter()

    def count_calls(name, function):
        def call_function(*arguments):
            counts[name] += 1
            return function(*arguments)

        return call_function

    names, create_functions = ("forward", "backward"), _native.CpuLag.create_kernel_functions
    monkeypatch.setattr(
        _native.CpuLag,
        "create_kernel_functions",
        lambda *arguments: map(count_calls, names, create_functions(*arguments)),
    )
    for kernel_class in _native.CpuMix, _native.CpuLinear:
        for name in names:
            monkeypatch.setattr(kernel_class, name, count_calls(name, getattr(kernel_class, name)))
    return counts


@pytest.mark.parametrize("per_variable", [False, True])
def test_cpu_kernel_converges_to_the_reference_weights(per_variable, kernel_calls):
    expected, expected_model = run_evaluation(
        epochs=8, per_variable=per_variable, backend="reference"
    )
    assert not kernel_calls
    actual, actual_model = run_evaluation(epochs=8, per_variable=per_variable)
    # 361 training windows are 12 batches, and the model has 2 layers.
    assert kernel_calls["forward"] > kernel_calls["backward"] == actual.epochs * 12 * 2
    assert (actual.backend, expected.backend) == ("cpu", "reference")
    assert actual.mse == pytest.approx(expected.mse, rel=1e-4)
    assert_close(actual_model.state_dict(), expected_model.state_dict(), atol=1e-4, rtol=0)


def test_dense_model_calls_no_kernel(kernel_calls):
    assert run_evaluation(model="linear")[0].backend == "torch"
    assert not kernel_calls


@pytest.mark.parametrize("batch_size", [1, 32, 128])
def test_score_is_independent_of_batch_size(batch_size):
    series = torch.tensor(TABLE.to_numpy()[:160], dtype=torch.float32)
    windows, model = Windows(series, 48, 12), models.LagNet(48, 12, 3)
    errors = torch.stack([model(series[i : i + 48]) - series[i + 48 : i + 60] for i in range(101)])
    expected = errors.square().mean().item(), errors.abs().mean().item()
    assert score(model, windows, batch_size) == pytest.approx(expected, rel=1e-5)


def test_score_rejects_a_forecast_that_would_broadcast():
    with pytest.raises(ValueError, match=r"\[6, 1, 2\]; expected \[6, 2, 2\]"):
        score(create_seasonal_naive(1), Windows(torch.zeros(10, 2), 3, 2))


@pytest.mark.parametrize("name", ["lagnet", "laglayer", "searchcast"])  # one per solver
def test_evaluate_excludes_test_rows_from_the_fit(name):
    changed = TABLE.copy()
    changed.iloc[480:] *= 1000
    recipe = Recipe(epochs=2) if name == "lagnet" else None
    (before, model), (after, changed_model) = (
        evaluate(table, name, 12, lookback=48, recipe=recipe, device="cpu")
        for table in (TABLE, changed)
    )
    assert_close(changed_model.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert after.validation_mse == before.validation_mse
    assert after.mse > 1000 * before.mse


def test_evaluate_matches_naive_on_constant_and_spiked_series():
    table = pd.DataFrame({"constant": [0.1] * 600})
    assert run_evaluation(table)[0].mse < 1e-6
    table["spike"] = (table.index == 300) * 1.0
    assert run_evaluation(table)[0].mse < 1e-6  # the spike is in the training rows
    table.loc[530, "spike"] = 1.0
    *_, test_windows = split_windows(table, "70/10/20", 48, 12)
    assert run_evaluation(table)[0].mse < score(create_seasonal_naive(12), test_windows).mse


def test_seed_determines_the_run_and_preserves_the_global_rng():
    state = torch.get_rng_state()
    first = run_evaluation(seed=1)[0].mse
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert run_evaluation(seed=1)[0].mse == first != run_evaluation(seed=2)[0].mse


def test_early_stopping_restores_the_best_epoch(capsys):
    # Fitting a cycle makes the forecast of noise worse with each epoch.
    cycle = torch.arange(400.0).sin()[:, None]
    with fork_seeded_rng(0):
        model, noise = models.LinearModel(8, 4, 1), Windows(torch.randn(400, 1), 8, 4)
    epochs = train(model, Windows(cycle, 8, 4), noise, Recipe(patience=3), progress=True)
    errors = [epoch.validation_mse for epoch in epochs]
    assert len(epochs) == errors.index(min(errors)) + 1 + 3 < 20
    assert score(model, noise).mse == pytest.approx(min(errors))
    assert not model.training
    out, err = capsys.readouterr()
    assert (out, err.count("validation MSE")) == ("", len(epochs))


@pytest.mark.parametrize("learning_rate", [100, 1e30])
def test_train_raises_on_divergence(learning_rate):
    with pytest.raises(FloatingPointError, match=r"diverged in epoch 1.*lower the learning rate"):
        run_evaluation(learning_rate=learning_rate)


@pytest.mark.parametrize("max_norm", [0.01, math.inf])
def test_adam_equals_torch_with_clipping_and_selective_decay(max_norm):
    with fork_seeded_rng(0):
        model, batches = models.LagNet(8, 4, 2), torch.randn(5, 3, 8, 2)
    model.unused = torch.nn.Parameter(torch.ones(1))
    expected_model = copy.deepcopy(model)
    groups = [
        {"params": p, "weight_decay": 0.1 if name.endswith(("k", "unused")) else 0}
        for name, p in expected_model.named_parameters()
    ]
    adam, expected = Adam(model.named_parameters(), 0.1, max_norm), torch.optim.Adam(groups, 0.01)
    for x in batches:
        model(x).square().mean().backward()
        adam.step(0.01)
        expected.zero_grad()
        expected_model(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(expected_model.parameters(), max_norm)
        expected.step()
    assert_close(model.state_dict(), expected_model.state_dict())


LAYOUTS = {
    "contiguous": lambda base: base,
    "transposed": lambda base: base.mT,
    "sliced": lambda base: base[:, :3],
    "strided": lambda base: base[1::2, ::2],
}


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=40)
@given(
    layouts=st.lists(
        st.tuples(
            st.sampled_from(list(LAYOUTS)),
            st.sampled_from([torch.float32, torch.float64, torch.complex64]),
        ),
        min_size=1,
        max_size=3,
    ),
    shape=st.tuples(st.integers(2, 9), st.integers(1, 20)),
    transpose_gradient=st.booleans(),
    max_norm=st.sampled_from([0.5, math.inf]),
)
def test_adam_equals_torch_for_any_layout_and_dtype(
    device, layouts, shape, transpose_gradient, max_norm
):
    bases = [torch.randn(shape, dtype=dtype, device=device) for _, dtype in layouts]
    expected_bases = [base.clone() for base in bases]
    parameters, expected_parameters = (
        [torch.nn.Parameter(LAYOUTS[name](t)) for (name, _), t in zip(layouts, group, strict=True)]
        for group in (bases, expected_bases)
    )
    adam = Adam([("weight", p) for p in parameters], 0.1, max_norm)
    expected_adam = torch.optim.Adam(expected_parameters, 0.1, weight_decay=0.1, foreach=False)
    for _ in range(3):
        for parameter, expected in zip(parameters, expected_parameters, strict=True):
            # Of the parameter's sign: if weight decay cancels it, Adam amplifies the rounding.
            gradient = parameter.detach() * (4 * torch.rand(parameter.shape, device=device))
            parameter.grad = gradient.mT.contiguous().mT if transpose_gradient else gradient
            expected.grad = gradient.clone()
        adam.step(0.1)
        torch.nn.utils.clip_grad_norm_(expected_parameters, max_norm)
        expected_adam.step()
    assert_close(bases, expected_bases, atol=1e-5, rtol=0)


class SpectralModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(9, 3, dtype=torch.complex64)

    def forward(self, x):
        return torch.fft.irfft(self.linear(torch.fft.rfft(x.mT)), 4).mT


class LazyModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.LazyLinear(4)

    def forward(self, x):
        return self.linear(x.mT).mT


@pytest.mark.parametrize("model_class", [SpectralModel, LazyModel])
def test_train_fits_complex_and_lazy_modules(model_class):
    windows = Windows(torch.arange(200.0).sin()[:, None], 16, 4)
    epochs = train(model_class(), windows, windows, Recipe(epochs=4, learning_rate=0.02))
    assert epochs[-1].validation_mse < 0.01  # the variance is 0.5


def test_score_uses_eval_mode_and_restores_each_submodule():
    model, windows = models.TStruct(16, 4, 2, patch=4, width=8), Windows(torch.randn(60, 2), 16, 4)
    expected = score(model.eval(), windows)
    model.train().head.eval()
    modes = [module.training for module in model.modules()]
    assert score(model, windows) == expected
    assert [module.training for module in model.modules()] == modes


def test_recipe_for_rejects_an_unknown_model():
    with pytest.raises(ValueError, match=r"'tstrcut'; expected one of .*tstruct"):
        recipe_for("tstrcut")


def test_train_rejects_the_moments_solver():
    windows = Windows(torch.randn(30, 1), 8, 4)
    with pytest.raises(ValueError, match=r"only runs Adam; call training\.fit"):
        train(models.LagLayerModel(8, 4, 1), windows, windows, Recipe(solver="moments"))


class DerivedModel(models.DLinear):
    pass


@pytest.mark.parametrize(
    ("build_model", "expected"),
    [
        (lambda: models.TStruct(8, 4, 1, patch=4, width=4), recipe_for("tstruct")),
        (lambda: models.LagNet(8, 4, 1), recipe_for("lagnet")),
        (lambda: DerivedModel(8, 4, 1), recipe_for("dlinear")),
        (LazyModel, Recipe(mixed_precision=False)),
    ],
)
def test_train_defaults_to_the_recipe_of_the_model(build_model, expected):
    windows = Windows(torch.randn(12, 1), 8, 4)
    with mock.patch(
        "lagkernels.training.solvers.gradient.loop.TrainingStep", wraps=TrainingStep
    ) as step_class:
        train(build_model(), windows, windows)
    assert step_class.call_args.args[2] == expected


def test_default_batch_size_is_256_on_etth1_and_shrinks_for_short_series():
    assert [Recipe().get_batch_size(windows) for windows in (7825, 10**6, 640, 3)] == [
        256,
        256,
        21,
        1,
    ]


@pytest.mark.parametrize(
    "fields",
    [{"epochs": 0}, {"learning_rate": math.nan}, {"weight_decay": -1}, {"max_gradient_norm": 0}],
)
def test_recipe_error_names_the_invalid_field(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} is"):
        Recipe(**fields)


def generate_series_with_missing_values(rows=160):
    series = torch.tensor(TABLE.to_numpy()[:rows], dtype=torch.float32)
    series[torch.rand_like(series) < 0.3] = series[:70, 1] = series[90:, 2] = torch.nan
    return series


@pytest.mark.parametrize("batch_size", [1, 32, 128])
def test_score_uses_only_observed_targets(batch_size):
    windows, model = (
        Windows(generate_series_with_missing_values(), 48, 12),
        models.LagNet(48, 12, 3),
    )
    history, target = windows.gather_batch(torch.arange(101))
    errors = (model(history) - target)[target.isfinite()]
    expected = errors.square().mean().item(), errors.abs().mean().item()
    assert score(model, windows, batch_size) == pytest.approx(expected, rel=1e-5)
    assert math.isnan(score(lambda x: x[:, :12] * math.nan, windows).mse)


def test_training_step_uses_only_observed_targets():
    windows, batch_indices = (
        Windows(generate_series_with_missing_values(), 48, 12),
        torch.arange(0, 101, 9),
    )
    model, gradients = models.LinearModel(48, 12, 3), []
    history, target = windows.gather_batch(batch_indices)
    expected = (model(history) - target)[target.isfinite()].square().mean()
    expected_gradients = torch.autograd.grad(expected, model.net.weight)
    model.net.weight.register_hook(lambda gradient: gradients.append(gradient.clone()))
    assert_close(TrainingStep(model, windows, Recipe())(batch_indices), expected)
    assert_close(gradients, expected_gradients)


def test_evaluate_tolerates_missing_values_and_a_late_series():
    table = TABLE.mask(torch.rand(TABLE.shape).numpy() < 0.03)
    table.iloc[:430, 2] = math.nan
    assert (
        run_evaluation(table, learning_rate=1e-2)[0].mse
        < 1.3 * run_evaluation(learning_rate=1e-2)[0].mse
    )
    table.iloc[420:480] = math.nan
    with pytest.raises(ValueError, match="validation split has 0 valid windows"):
        run_evaluation(table.iloc[:, :2])


class RecordingModel(torch.nn.Linear):
    """Records the first value of each history of each training batch."""

    def __init__(self, lookback):
        super().__init__(lookback, 1)
        self.batches = []

    def forward(self, x):
        if self.training:
            self.batches.append(x[:, 0, 0].tolist())
        return super().forward(x.mT).mT


@pytest.mark.parametrize("subset", ["random", "earliest"])
def test_train_uses_the_same_window_subset_in_every_epoch(subset):
    windows, model = Windows(torch.arange(104.0)[:, None], 4, 1), RecordingModel(4)
    recipe = Recipe(epochs=2, batch_size=50, training_fraction=0.2, subset=subset)
    train(model, windows, windows, recipe)
    first, second = map(set, model.batches)
    assert (len(first), first) == (20, second)
    assert (first == set(range(20))) == (subset == "earliest")


def test_default_batch_size_is_limited_for_wide_data(monkeypatch):
    assert Windows(torch.zeros(816, 862), 720, 96).max_batch_size == 23
    monkeypatch.setattr("lagkernels.data.windows._MAX_BATCH_ELEMENTS", 1000)
    windows, model, scored_batches = Windows(torch.zeros(1000, 10), 9, 1), RecordingModel(9), []
    train(model, windows, windows, Recipe(epochs=1))
    score(lambda x: scored_batches.append(x) or x[:, :1], windows)
    assert max(map(len, model.batches)) == max(map(len, scored_batches)) == 10


def test_noise_covers_one_run_per_history_for_any_batch_size():
    windows = Windows(torch.zeros(300, 3), 40, 2)

    def collect_histories(batch_size, seed):
        inputs = []
        noise = Noise(ratio=0.25, strength=5, seed=seed)
        score(lambda x: inputs.append(x) or x[:, :2], windows, batch_size, noise=noise)
        return torch.cat(inputs)

    noisy = collect_histories(7, seed=1)
    assert torch.equal(noisy, collect_histories(256, seed=1))
    assert not torch.equal(noisy, collect_histories(256, seed=2))
    steps = noisy.all(2).nonzero()[:, 1].view(259, 10)
    assert (steps.diff() == 1).all()
    assert set(steps[:, 0].tolist()) == set(range(31))
    assert noisy[noisy != 0].std() == pytest.approx(5, rel=0.03)
    assert not windows.series.any()
    with pytest.raises(ValueError, match="noise ratio is 2"):
        Noise(ratio=2)
