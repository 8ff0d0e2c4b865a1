"""Generation of candidate settings: lookback groups, a local search over penalties, and noise."""

import math
from collections import Counter
from itertools import pairwise, product

import torch

from lagkernels.models.searchcast import SearchSpace, Setting
from lagkernels.training.solvers.searchcast.trial import FactorSpec, MomentSpec, Trial

_MAX_SHORT_LOOKBACK, MAX_MEDIUM_LOOKBACK = 180, 720
_LOOKBACKS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 180, 256, 384, 512, 720, 1024, 1440)
# A penalty is 10 ** (exponent / 2).
_INITIAL_EXPONENTS, _EXPONENT_RANGE = [-6, -4, -2, 0], range(-14, 5)
# The long group is scored only if doubling the lookback last reduced the MSE by this fraction.
_MIN_LOOKBACK_GAIN = 0.002
# Noise must reduce the MSE by this fraction: smaller validation gains do not carry to test rows.
_MIN_NOISE_GAIN = 0.02
_NOISE_CANDIDATE_COUNT = 2


def group_lookbacks(space: SearchSpace, max_lookback: int) -> list[list[int]]:
    """Split the candidate lookbacks up to `max_lookback` into a short, medium and long group.

    Each group is fitted on the windows of its last lookback. Empty groups are omitted.
    """
    defaults = [*(lookback for lookback in _LOOKBACKS if lookback < max_lookback), max_lookback]
    lookbacks = [value for value in space.lookbacks or defaults if value >= space.min_lookback]
    # On short series, a wide first group would leave its short lookbacks too few windows.
    limits = 0, min(_MAX_SHORT_LOOKBACK, max(max_lookback // 3, 8)), MAX_MEDIUM_LOOKBACK, math.inf
    groups = [
        [value for value in lookbacks if low < value <= high] for low, high in pairwise(limits)
    ]
    return [group for group in groups if group]


def score_lookback_group(
    trial: Trial, space: SearchSpace, lookbacks: list[int], warm_start: Trial
) -> bool:
    """Add the noise-free settings of one lookback group to `trial`.

    The penalty search starts from the best penalties of `warm_start`.

    Returns:
        False if the group was skipped: it is the long one, and the error no longer decreases.
    """
    window_lookback = lookbacks[-1]
    is_long = window_lookback > MAX_MEDIUM_LOOKBACK
    if is_long and trial.settings and space.lookbacks is None and not _is_error_decreasing(trial):
        return False
    if is_long:
        max_penalty_count = 3 if trial.pooled else 2
    else:
        max_penalty_count = 14 if window_lookback <= _MAX_SHORT_LOOKBACK else 5
    tails = tuple(tail for tail in space.tails if tail <= window_lookback)
    for scope, method in product(space.scopes, space.methods):
        spec = MomentSpec(window_lookback, scope, method, tails if scope == "local" else (0,))
        if not spec.tails:
            continue
        if space.penalties is not None:
            trial.score_settings(spec, [FactorSpec(lookbacks, value) for value in space.penalties])
            continue
        scored_exponents: list[int] = []
        exponents = _INITIAL_EXPONENTS
        if warm_start.settings:
            exponents = _propose_exponents(warm_start.select_best()[1], scored_exponents)
        while exponents:
            trial.score_settings(spec, [FactorSpec(lookbacks, 10 ** (k / 2)) for k in exponents])
            scored_exponents += exponents
            same_group_mask = [setting.moment_key == spec[:3] for setting in trial.settings]
            exponents = _propose_exponents(trial.select_best(same_group_mask)[1], scored_exponents)
            exponents = exponents[: max(max_penalty_count - len(scored_exponents), 0)]
    trial.clear_cache()
    return True


def score_noise(trial: Trial, space: SearchSpace) -> None:
    """Add noise-augmented variants of the settings that are best for the most step groups.

    Optional noise seldom helps, so it is screened first in the shortest, cheapest lookback group.
    """
    noises = [*product((kind for kind in space.noises if kind != "none"), space.sigmas)]
    if not noises:
        return
    noise_free_count, is_optional = len(trial.settings), "none" in space.noises
    min_errors, best_settings = trial.select_best()
    short_min_errors, short_best_settings = trial.select_best(
        [setting.window_lookback == trial.settings[0].window_lookback for setting in trial.settings]
    )
    augmented: set[Setting] = set()

    def score_most_common(settings: list[Setting], count: int) -> None:
        for setting, _ in Counter(settings).most_common(count):
            if setting not in augmented:
                augmented.add(setting)
                trial.score_settings(
                    MomentSpec(*setting.moment_key, (setting.tail,)),
                    [FactorSpec([setting.lookback], setting.penalty, *noise) for noise in noises],
                )

    max_error_ratio = 1 - _MIN_NOISE_GAIN
    if is_optional:
        score_most_common(short_best_settings, 1)
    if (
        not is_optional
        or (trial.errors[noise_free_count:] < max_error_ratio * short_min_errors).any()
    ):
        score_most_common(best_settings, _NOISE_CANDIDATE_COUNT)
    trial.clear_cache()
    if is_optional:
        noisy_errors = trial.errors[noise_free_count:]
        noisy_errors[noisy_errors > max_error_ratio * min_errors] = torch.inf
    else:  # The noise-free settings are outside the space; they only ranked the candidates.
        trial.errors[:noise_free_count] = torch.inf


def _is_error_decreasing(trial: Trial) -> bool:
    half_lookback = max(setting.lookback for setting in trial.settings) / 2
    shorter_mask = [setting.lookback <= half_lookback for setting in trial.settings]
    if not any(shorter_mask):
        return True
    return (
        trial.min_mse < (1 - _MIN_LOOKBACK_GAIN) * trial.select_best(shorter_mask)[0].mean().item()
    )


def _propose_exponents(best_settings: list[Setting], scored_exponents: list[int]) -> list[int]:
    """Return up to two unscored exponents, equal or adjacent to those of most `best_settings`."""
    votes: Counter[int] = Counter()
    for setting in best_settings:
        k = round(2 * math.log10(setting.penalty))
        votes.update((k, k, k + 1, k - 1))
    ranked = (k for k, _ in votes.most_common())
    return [k for k in ranked if k in _EXPONENT_RANGE and k not in scored_exponents][:2]
