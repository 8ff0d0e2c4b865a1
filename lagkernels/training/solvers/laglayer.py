"""The `laglayer` model fitted from moments.

Under RevIN its forecast is W (x - m) + s · bias + m, with m and s the window's mean and standard
deviation, so its MSE is a quadratic form in the moments. A square root of the Gram matrix is a
design matrix of lookback + 1 rows with the same MSE, which `lag_linear` takes as its input.
"""

import math
from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor

from lagkernels.data.splits import ShortSeriesError
from lagkernels.models import LagLayerModel
from lagkernels.nn import LagLayer
from lagkernels.ops.lag import lag_linear
from lagkernels.training import distributed
from lagkernels.training.solvers.base import FitData, Solver
from lagkernels.training.solvers.lbfgs import iterate_lbfgs
from lagkernels.training.solvers.moments import Segments, center_moments, compute_window_moments
from lagkernels.training.solvers.moments.normalization import create_local_feature_function

_MAX_ITERATIONS = 300
_EARLY_STOPPING_STEPS = 20

LossFunction = Callable[[Tensor], Tensor]


class LagLayerSolver(Solver[LagLayerModel]):
    """Minimizes the training MSE by L-BFGS, and selects the iteration on validation."""

    _iteration_counts: list[int]
    """The selected count for each operator, the shared one first."""

    @torch.no_grad()
    def fit_model(self, data: FitData) -> LagLayerModel:
        model = self.build_model(data)
        lookback, horizon, train_end = model.lookback, model.horizon, data.train_row_count
        train_segments, segments = Segments(data.series[:train_end]), Segments(data.series)
        splits = (
            (train_segments.filled, train_segments.compute_origin_mask(lookback, horizon)),
            (
                segments.filled,
                segments.compute_origin_mask(1, horizon) & (segments.row_indices >= train_end - 1),
            ),
        )
        if not all(origin_mask.any() for _, origin_mask in splits):
            raise ShortSeriesError(
                "the series are too short, or have too many missing values: laglayer needs "
                f"{lookback + horizon} consecutive training rows and {horizon} validation rows"
            )
        self._iteration_counts = []

        def fit_operator(channels: slice, initial: Tensor) -> Tensor:
            train_loss, validation_loss = (
                _build_loss(model, x[channels], origin_mask[channels]) for x, origin_mask in splits
            )
            best_vector, best_loss, best_iteration = initial, float(validation_loss(initial)), 0
            vectors = islice(iterate_lbfgs(train_loss, initial), _MAX_ITERATIONS)
            for iteration, vector in enumerate(vectors, 1):
                if (loss := float(validation_loss(vector))) < best_loss:
                    best_vector, best_loss, best_iteration = vector, loss, iteration
                if iteration >= best_iteration + _EARLY_STOPPING_STEPS:
                    break
            _check_finite(best_loss)
            self._iteration_counts.append(best_iteration)
            return best_vector

        _fit_operators(model, fit_operator)
        return model

    @torch.no_grad()
    def refit_model(self, model: LagLayerModel, data: FitData) -> None:
        segments, iteration_counts = Segments(data.series), iter(self._iteration_counts)
        origin_mask = segments.compute_origin_mask(model.lookback, model.horizon)
        if not origin_mask.any():
            raise ValueError(f"no series has the {model.lookback + model.horizon} rows of a window")

        def fit_operator(channels: slice, initial: Tensor) -> Tensor:
            train_loss = _build_loss(model, segments.filled[channels], origin_mask[channels])
            *_, vector = (
                initial,
                *islice(iterate_lbfgs(train_loss, initial), next(iteration_counts)),
            )
            _check_finite(float(train_loss(vector)))
            return vector

        _fit_operators(model, fit_operator)


def _fit_operators(model: LagLayerModel, fit_operator: Callable[[slice, Tensor], Tensor]) -> None:
    """Set the parameters by `fit_operator(channels, initial)`.

    Operators per variable start from the shared one, and each is fitted to its own series.
    """
    layer = model.net
    assert isinstance(layer, LagLayer)
    parameters = dict(layer.named_parameters())
    # Scales of 1 and other parameters of 0 forecast the window's mean.
    initial_values = [
        p.new_full(p.shape[-1:], name in ("alpha", "beta")) for name, p in parameters.items()
    ]
    solution = fit_operator(slice(None), torch.cat(initial_values).float())
    if layer.channels is not None:
        solution = torch.stack(
            [fit_operator(slice(c, c + 1), solution) for c in range(layer.channels)]
        )
    # Every rank fits independently; the broadcast removes rounding differences.
    parts = distributed.broadcast_tensor(solution).split(list(map(len, initial_values)), -1)
    for parameter, values in zip(parameters.values(), parts, strict=True):
        parameter.copy_(values)


def _build_loss(model: LagLayerModel, x: Tensor, origin_mask: Tensor) -> LossFunction:
    """Map one operator's parameters to the MSE of the windows in `origin_mask`, plus a constant."""
    layer, horizon = model.net, model.horizon
    assert isinstance(layer, LagLayer)
    sizes = {name: p.shape[-1] for name, p in layer.named_parameters()}
    lags, scale, targets = build_equivalent_design_matrix(x, origin_mask, model.lookback, horizon)

    def compute_loss(vector: Tensor) -> Tensor:
        parameters = dict(zip(sizes, vector.split(list(sizes.values())), strict=True))
        bias = parameters.pop("bias")
        forecast = lag_linear(lags, **parameters, backend=layer.backend)
        return torch.square(forecast + scale * bias - targets).sum() / horizon

    return compute_loss


def _check_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError("the error overflows; look for extreme values in the series")


def build_equivalent_design_matrix(
    x: Tensor, origin_mask: Tensor, lookback: int, horizon: int
) -> list[Tensor]:
    """Reduce the windows of x [channels, rows] that `origin_mask` selects to n = lookback + 1 rows.

    Returns centered histories [n, lookback], scales [n, 1] and centered targets [n, horizon]. Their
    summed squared error equals the mean over the windows, plus a constant.
    """
    moments = compute_window_moments(
        x, origin_mask, lookback, horizon, create_local_feature_function("standard", [lookback])
    )
    xx, xy = (
        m / moments.window_count.clamp(min=1) for m in center_moments(moments, lookback, 0)[:2]
    )
    eigenvalues, eigenvectors = torch.linalg.eigh(xx)
    roots = eigenvalues.where(eigenvalues > 1e-12 * eigenvalues[-1], 0).sqrt()[:, None]
    rows, targets = roots * eigenvectors.mT, eigenvectors.mT @ xy / roots.where(roots > 0, math.inf)
    return [t.float().contiguous() for t in (rows[:, :-1].flip(1), rows[:, -1:], targets)]
