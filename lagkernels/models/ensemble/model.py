"""The `auto` model, a weighted average of closed-form members, and `theta` and `seasonal-naive`."""

import json
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lagkernels.models.base import Model
from lagkernels.models.ensemble.decomposition import Decomposition, decompose_windows
from lagkernels.models.ensemble.features import build_features
from lagkernels.models.ensemble.normalization import detect_intermittent, normalize_windows
from lagkernels.models.searchcast import SearchCast
from lagkernels.models.seasonal_naive import get_seasonal_lag_indices
from lagkernels.utils.validation import validate_sizes

RIDGE_MEMBERS = ("window ridge", "step ridge")

# Shorter windows are padded, so that every feature exists.
_MIN_WINDOW_LENGTH = 16
# What a CPU's cache holds. A GPU takes more, since each operation costs a launch there.
_BATCH_VALUE_COUNT = 1 << 19
# A ridge member may differ from Theta by this many of Theta's error scales, plus as many units.
_MAX_CORRECTION = 6.0
_BUFFER_NAMES = (
    "projection",
    "window_coefficients",
    "step_coefficients",
    "weights",
    "search_log_scales",
)


class MemberForecasts(NamedTuple):
    """In the units and the dtype of the input."""

    values: Tensor
    """[windows, members, horizon]"""
    error_scale: Tensor
    """[windows, horizon]: proportional to the expected error; 0 for a constant window."""


class Ensemble(Model):
    """A weighted average of naive forecasts, Theta and two pooled ridge regressions.

    For long horizons, SearchCast is a member too. The module is not differentiable.

    Each window is normalised by its own values, so the input may have any units, and NaN before
    the start of a series. `training.fit` selects `lookback`, the coefficients and the weights.

    Args:
        lookback: The longest history that the fit may select.
        horizon: The number of forecast steps.
        channels: The number of series.
        periods: Season lengths in rows; 1 is no season. None infers them from the data.

    Attributes:
        periods: The season lengths in use, in ascending order.
        member_names: The members in use. Those that end in "(log)" work on logarithms.
        window_length: The rows that the members read, except `search`, which may read more.
        search: The member "searchcast", if it is in use.
        weights: [channels + 2, members]. The last two rows serve new series: regular, intermittent.
        error_ratio: The validation MAE over that of seasonal naive, or None if there are no errors.

    Raises:
        ValueError: If a size or a period is not a positive integer.
    """

    candidate_names: ClassVar[tuple[str, ...]] = (
        "naive",
        "seasonal naive",
        "long seasonal naive",
        "drift",
        "mean",
        "theta",
        *RIDGE_MEMBERS,
        "searchcast",
    )
    projection: Tensor
    window_coefficients: Tensor
    """[spaces, features, horizon]"""
    step_coefficients: Tensor
    """[spaces, features, horizon]"""
    search_log_scales: Tensor
    """[channels], log2 of the standard deviation by which SearchCast's input is divided."""
    weights: Tensor

    def __init__(
        self,
        lookback: int,
        horizon: int,
        channels: int,
        *,
        periods: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(lookback, horizon, channels)
        requested = [periods] if isinstance(periods, int) else periods or ()
        for period in requested:
            validate_sizes(periods=period)
        self.infers_periods = periods is None
        self.periods = tuple(sorted({period for period in requested if period > 1}))
        self.member_names: list[str] = []
        self.error_ratio: float | None = None
        self.window_length = lookback
        self.search: SearchCast | None = None
        for name in _BUFFER_NAMES:
            self.register_buffer(name, torch.empty(0))

    @property
    def base_period(self) -> int:
        """The shortest period, which seasonal naive repeats; 1 if there is none."""
        return self.periods[0] if self.periods else 1

    @property
    def log_flags(self) -> tuple[bool, ...]:
        """For each space that the members work in, whether it is that of logarithms."""
        return (False, True) if "theta (log)" in self.member_names else (False,)

    @property
    def has_ridge_members(self) -> bool:
        """Whether the model has coefficients."""
        return RIDGE_MEMBERS[0] in self.member_names

    def forecast(self, x: Tensor) -> Tensor:
        # Ordered by series, so that a batch needs the SearchCast weights of only a few.
        windows = x.movedim(-1, 0).reshape(-1, self.lookback)
        channels = torch.arange(self.channels, device=x.device)
        values, _ = self.forecast_windows(windows, channels.repeat_interleave(x.shape[:-2].numel()))
        return values.view(self.channels, *x.shape[:-2], self.horizon).movedim(0, -1)

    @torch.no_grad()
    def forecast_windows(self, windows: Tensor, series_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Forecast any of the fitted series, and new ones.

        Args:
            windows: [windows, lookback], with NaN only before the start of a series.
            series_indices: [windows], the channel of each window, or -1 for a new series.

        Returns:
            The forecasts and their error scales, both [windows, horizon].

        Raises:
            RuntimeError: If the model is not fitted.
        """
        if not len(self.weights):
            raise RuntimeError(f"this {type(self).__name__} is not fitted; use training.fit")
        values, scales = (windows.new_empty(len(windows), self.horizon) for _ in range(2))
        batch_size = self.get_batch_size(windows.device)
        for start in range(0, len(windows), batch_size):
            rows = slice(start, start + batch_size)
            batch, indices = windows[rows], series_indices[rows]
            members, scales[rows] = self.forecast_members(batch, indices)
            indices = indices.where(indices >= 0, self.channels + detect_intermittent(batch))
            # Relative to the last value, since float32 weights do not sum to exactly 1.
            changes = self.weights[indices, None].to(batch.dtype) @ (members - batch[:, -1:, None])
            values[rows] = changes[:, 0] + batch[:, -1:]
        return values, scales

    def get_batch_size(self, device: torch.device) -> int:
        """Return the number of windows to process at once."""
        value_count = _BATCH_VALUE_COUNT * (1 if device.type == "cpu" else 64)
        return max(1, value_count // (self.lookback + 4 * self.horizon))

    def decompose(self, windows: Tensor, use_log: bool) -> Decomposition:
        """Normalise and decompose windows [windows, lookback], in log space where it exists."""
        windows = windows[:, -self.window_length :]
        log_mask = ~detect_intermittent(windows) if use_log else None
        if (padding := _MIN_WINDOW_LENGTH - windows.shape[1]) > 0:
            windows = F.pad(windows, (padding, 0), value=math.nan)
        normalized = normalize_windows(windows, self.base_period, log_mask)
        return decompose_windows(normalized, self.periods, self.horizon)

    def forecast_members(self, windows: Tensor, series_indices: Tensor) -> MemberForecasts:
        """Return the forecast of each of `member_names` for the input of `forecast_windows`."""
        forecasts = self.forecast_naive_members(windows)
        for space, use_log in enumerate(self.log_flags):
            parts = self.decompose(windows, use_log)
            scale, theta = parts.estimate_error_scale(), parts.forecast_theta()[:, None]
            if not use_log:
                error_scale = scale * parts.windows.unit
            if self.has_ridge_members:
                limit = _MAX_CORRECTION * (scale[:, None] + 1)
                corrections = self._predict_corrections(parts, space).clamp_(-limit, limit)
                theta = torch.cat([theta, theta + corrections], 1)
            names = [name + " (log)" * use_log for name in ("theta", *RIDGE_MEMBERS)]
            forecasts |= zip(names, parts.windows.restore_units(theta).unbind(1), strict=False)
        if self.search is not None:
            default = forecasts[RIDGE_MEMBERS[0]]
            forecasts["searchcast"] = _run_search(
                self.search, self.search_log_scales, windows, series_indices, default
            )
        values = torch.stack([forecasts[name] for name in self.member_names], 1)
        return MemberForecasts(values, error_scale)

    def forecast_naive_members(self, windows: Tensor) -> dict[str, Tensor]:
        """Return {name: forecast [windows, horizon]} for the members that need no fit."""
        windows = windows[:, -self.window_length :]
        steps, last = torch.arange(self.horizon, device=windows.device), windows[:, -1:]
        period, longest = self.base_period, max(self.periods, default=1)
        seasonal = windows[:, get_seasonal_lag_indices(steps, period)]
        seasonal = seasonal.where(~seasonal.isnan(), last)
        long_seasonal = windows[:, get_seasonal_lag_indices(steps, longest)]
        drift = (windows[:, period:] - windows[:, :-period]).nanmean(1, keepdim=True).nan_to_num()
        return {
            "naive": last.expand_as(seasonal),
            "seasonal naive": seasonal,
            "long seasonal naive": long_seasonal.where(~long_seasonal.isnan(), seasonal),
            "drift": seasonal + drift * (steps // period + 1),
            "mean": ((windows - last).nanmean(1, keepdim=True) + last).expand_as(seasonal),
        }

    def _predict_corrections(self, parts: Decomposition, space: int) -> Tensor:
        """[windows, 2, horizon]: what each ridge member adds to Theta."""
        steps = torch.arange(self.horizon, device=self.projection.device)
        window, origin, step = build_features(parts, self.projection.float(), steps[None])
        of_origin, of_step = (
            self.step_coefficients[space].float().split([origin.shape[1], step.shape[2]])
        )
        by_step = origin @ of_origin + torch.einsum("whf,fh->wh", step, of_step)
        return torch.stack([window @ self.window_coefficients[space].float(), by_step], 1)

    def format_selection(self) -> str:
        """Return the periods, the mean weights and the validation result, as part of a line."""
        family_weights: dict[str, float] = {}
        mean_weights = self.weights[: self.channels].mean(0).tolist()
        for name, weight in zip(self.member_names, mean_weights, strict=True):
            family = name.removesuffix(" (log)").removeprefix("long ")
            family = "ridge" if family in RIDGE_MEMBERS else family
            family_weights[family] = family_weights.get(family, 0) + weight
        ranked = sorted(family_weights.items(), key=lambda item: -item[1])
        members = ", ".join(f"{name} {weight:.0%}" for name, weight in ranked if weight >= 0.05)
        periods = " and ".join(map(str, self.periods))
        baseline = "seasonal naive" if periods else "seasonal naive (period 1)"
        result = (
            "no errors to validate on"
            if self.error_ratio is None
            else f"validation MAE {self.error_ratio:.2f} of {baseline}"
        )
        return f"{members}; {f'period {periods}' if periods else 'no season'}; {result}"

    def get_extra_state(self) -> Tensor:
        # As bytes, so that a state dict holds only tensors.
        state = {
            "lookback": self.lookback,
            "window_length": self.window_length,
            "periods": self.periods,
            "members": self.member_names,
            "error_ratio": self.error_ratio,
        }
        return torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        saved = json.loads(state.cpu().numpy().tobytes())
        self.lookback, self.periods = saved["lookback"], tuple(saved["periods"])
        self.window_length = saved["window_length"]
        self.member_names, self.error_ratio = saved["members"], saved["error_ratio"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The fit selects the shapes, so a new module takes them from the state.
        for name in _BUFFER_NAMES:
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, getattr(self, name).new_empty(saved.shape))
        has_search = f"{prefix}search.weight" in state_dict
        sizes = self.lookback, self.horizon, self.channels
        self.search = SearchCast(*sizes).to(self.weights).eval() if has_search else None
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _run_search(
    search: SearchCast, log_scales: Tensor, windows: Tensor, series_indices: Tensor, default: Tensor
) -> Tensor:
    """SearchCast's forecast, or `default` for a series that is new or shorter than its lookback."""
    # It commutes with shifting, but not with scaling: its variances have a floor.
    last, unit = windows[:, -1:], log_scales[series_indices, None].to(windows.dtype).exp2()
    x = ((windows[:, -search.lookback :] - last) / unit).to(search.weight.dtype)
    normalized = x.new_full(default.shape, math.nan)
    for index in series_indices[series_indices >= 0].unique().tolist():
        rows = series_indices == index
        normalized[rows] = search.forecast(x[rows, :, None], slice(index, index + 1))[..., 0]
    values = normalized * unit + last
    return values.where(values.isfinite(), default)


class Theta(Ensemble):
    """The Theta method on seasonally adjusted values and on their logarithms. See `Ensemble`."""

    candidate_names = ("theta",)


class SeasonalNaive(Ensemble):
    """Repeats the last cycle of the shortest period, or the last value. See `Ensemble`."""

    candidate_names = ("seasonal naive",)
