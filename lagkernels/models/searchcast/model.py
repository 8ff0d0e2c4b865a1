"""The SearchCast module: its weights, forward pass and state dict."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch import Tensor, nn

from lagkernels.models.base import Model
from lagkernels.models.options import reject_unused_options
from lagkernels.models.searchcast.search_space import (
    Method,
    Noise,
    Scope,
    SearchResult,
    SearchSpace,
    deserialize_result,
    parse_axis,
    serialize_result,
)

if TYPE_CHECKING:
    import pandas as pd

VARIANCE_EPSILON = 1e-5
"""Added to a tail's variance before the square root."""

_SETTING_COLUMNS = ("lookback", "scope", "method", "tail", "noise", "sigma", "penalty")


class SearchCast(Model):
    """A linear forecast from the lags, and from the median and standard deviation of their tail.

    Maps [batch, lookback, channels] to [batch, horizon, channels]. A new instance has no weights:
    `training.fit` searches the options and solves for them, and `load_state_dict` restores them.
    Each option from `lookbacks` to `penalty` takes one value, or a sequence of candidates.

    Args:
        lookback: The maximum lookback. After a fit, the attribute is the longest selected one.
        horizon: The number of forecast steps.
        channels: The number of series.
        lookbacks: Candidate lookbacks. None derives them from the data.
        scope: "local" centres each window on its tail; "global" scales each series.
        method: "standard" centres on the mean, "robust" on the median.
        tail: The number of most recent values that give the local centre and scale.
        noise: The augmentation of the history: "none", "time" or "frequency".
        sigma: The standard deviation of that noise.
        penalty: The ridge penalty per training window. None searches from 1e-7 to 100.
        step_group: The number of consecutive forecast steps that share a setting.
        series_group: The number of adjacent series that share a setting. None is all series.
        pooled: Whether a series group shares one regression. None selects it on validation.
        folds: The number of expanding validation folds.

    Attributes:
        weight: [1 or channels, horizon, lookback], oldest lag first. Includes mean centring.
        by_statistic: [1 or channels, horizon, statistics], the weights of the last value, the
            medians of `median_tails` and the standard deviations of `scale_tails`.
        bias: [channels, horizon].

    Raises:
        ValueError: An option is out of range, or another option leaves it without effect.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        channels: int,
        *,
        lookbacks: int | Sequence[int] | None = None,
        scope: Scope | Sequence[Scope] = "local",
        method: Method | Sequence[Method] = "standard",
        tail: int | Sequence[int] = (1, 4, 16, 64, 256),
        noise: Noise | Sequence[Noise] = ("none", "frequency"),
        sigma: float | Sequence[float] = (0.2, 0.5),
        penalty: float | Sequence[float] | None = None,
        step_group: int = 24,
        series_group: int | None = None,
        pooled: bool | None = None,
        folds: int = 3,
    ) -> None:
        super().__init__(lookback, horizon, channels)
        self.search_space = space = SearchSpace(
            lookbacks=None if lookbacks is None else parse_axis("lookbacks", lookbacks),
            scopes=parse_axis("scope", scope, get_args(Scope)),
            methods=parse_axis("method", method, get_args(Method)),
            tails=parse_axis("tail", tail),
            noises=parse_axis("noise", noise, get_args(Noise)),
            sigmas=parse_axis("sigma", sigma),
            penalties=None if penalty is None else parse_axis("penalty", penalty),
            step_group=step_group,
            series_group=series_group,
            pooled=pooled,
            fold_count=folds,
        )
        if space.noises == ("none",):
            reject_unused_options(SearchCast, "noise is 'none'", sigma=space.sigmas)
        if space.scopes == ("global",):
            reject_unused_options(SearchCast, "scope is 'global'", tail=space.tails)
        if series_group == 1:
            reject_unused_options(SearchCast, "series_group is 1", pooled=pooled)
        self.set_search_result(SearchResult([], {}))

    def set_search_result(self, result: SearchResult) -> None:
        """Store `result`, set `lookback`, and replace the parameters by zeros of the new shapes."""
        self.search_result, cells = result, result.cells
        local_settings = [cell.setting for cell in cells if cell.setting.scope == "local"]
        self.scale_tails = sorted({setting.tail for setting in local_settings})
        self.median_tails = sorted(
            {setting.tail for setting in local_settings if setting.method == "robust"}
        )
        self.lookback = max((cell.setting.lookback for cell in cells), default=self.lookback)
        channel_count = self.channels if cells else 0
        is_pooled = all(len(cell.series) == self.channels for cell in cells)
        matrix_count = min(1, channel_count) if is_pooled else channel_count
        statistic_count = 1 + len(self.median_tails) + len(self.scale_tails)
        new_zeros = next(self.parameters(), torch.empty(0)).new_zeros
        self.weight = nn.Parameter(new_zeros(matrix_count, self.horizon, self.lookback))
        self.by_statistic = nn.Parameter(new_zeros(matrix_count, self.horizon, statistic_count))
        self.bias = nn.Parameter(new_zeros(channel_count, self.horizon))

    def forecast(self, x: Tensor, channels: slice = slice(None)) -> Tensor:
        """Map x [batch, lookback, channels] to [batch, horizon, channels].

        `x` holds only the channels that the slice `channels` selects.

        Raises:
            RuntimeError: The model has not been fitted or loaded.
        """
        if not self.search_result.cells:
            raise RuntimeError("this SearchCast has no weights yet; get one from training.fit")
        last_value = x.mT[..., -1:]
        lags = x.mT - last_value  # avoids cancellation when the level is large
        statistics = [last_value]
        for tail in self.median_tails:
            statistics.append(lags[..., -tail:].median(-1, keepdim=True).values)
        for tail in self.scale_tails:
            centered = lags[..., -tail:] - lags[..., -tail:].mean(-1, keepdim=True)
            statistics.append((centered.square().mean(-1, keepdim=True) + VARIANCE_EPSILON).sqrt())
        matrices = channels if len(self.weight) > 1 else slice(None)
        y = _apply_weight(self.weight[matrices], lags)
        y.add_(_apply_weight(self.by_statistic[matrices], torch.cat(statistics, -1)))
        return y.add_(self.bias[channels]).mT

    @property
    def cells(self) -> "pd.DataFrame":
        """The selected settings, one row per cell. `series` lists the cell's channel indices."""
        import pandas as pd

        rows = [cell._asdict() | cell.setting._asdict() for cell in self.search_result.cells]
        columns = ["series", "first_step", "last_step", *_SETTING_COLUMNS, "validation_mse"]
        return pd.DataFrame(rows, columns=columns)

    @property
    def error_by_lookback(self) -> "pd.DataFrame":
        """The minimum validation MSE of each scored lookback (row) and step group (column)."""
        import pandas as pd

        first_steps = range(1, self.horizon + 1, self.search_space.step_group)
        errors = self.search_result.mse_by_lookback
        table = pd.DataFrame(list(errors.values()), list(errors), first_steps)
        return table.rename_axis(index="lookback", columns="first_step")

    def get_extra_state(self) -> Tensor:
        """Return the search result as uint8 JSON, so that the state dict holds only tensors."""
        return torch.frombuffer(bytearray(serialize_result(self.search_result)), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Do nothing: `state` determines the parameter shapes, so it is applied before them."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (state := state_dict.get(f"{prefix}_extra_state")) is not None:
            result = deserialize_result(state.cpu().numpy().tobytes())
            if result.cells != self.search_result.cells:
                self.set_search_result(result)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _apply_weight(weight: Tensor, x: Tensor) -> Tensor:
    """Multiply x [..., channels, in] by weight [1 or channels, out, in]."""
    if len(weight) == 1:
        return nn.functional.linear(x, weight[0])
    return torch.einsum("...ci,coi->...co", x, weight)
