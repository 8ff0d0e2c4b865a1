"""Cases of all ops with random sizes, drawn from a `random.Random`."""

import math

import torch

from python_tests.support.cases import (
    create_conv_case,
    create_lag_case,
    create_linear_case,
    create_mix_case,
    create_ridge_case,
)


def _draw_subset(rng, *names):
    return [name for name in names if rng.random() < 0.7]


def _draw_sizes(rng, max_work, *limits):
    """Return a log-uniform size from 1 to each limit, with a product of at most `max_work`."""
    while True:
        sizes = [round(limit ** rng.random()) for limit in limits]
        if math.prod(sizes) <= max_work:
            return sizes


def draw_lag_case(rng, max_work):
    rows, channels, maps_in, maps_out, lookback, horizon = _draw_sizes(
        rng, max_work, 3000, 9, 12, 12, 3000, 3000
    )
    return create_lag_case(
        lookback,
        horizon,
        maps=rng.choice([None, (maps_in, maps_out), (maps_in, maps_out)]),
        channels=rng.choice([None, channels]),
        activation=rng.choice([None, "gelu"]),
        optional=_draw_subset(rng, "alpha", "beta", "bias"),
        rows=rows,
    )


def draw_conv_case(rng, max_work):
    rows, channels, tap_count, extra_length = _draw_sizes(rng, max_work // 10, 600, 70, 1500, 3000)
    length = tap_count + extra_length - 1
    return create_conv_case(channels, length, tap_count, has_bias=rng.random() < 0.7, rows=rows)


def draw_mix_case(rng, max_work):
    rows, bases, patches, width = _draw_sizes(rng, max_work // 30, 3000, 40, 130, 300)
    return create_mix_case(bases, patches, width, dropout_p=rng.choice([0.0, 0.25]), rows=rows)


def draw_linear_case(rng, max_work):
    rows, inputs, outputs = _draw_sizes(rng, max_work, 3000, 700, 700)
    return create_linear_case(
        inputs,
        outputs,
        activation=rng.choice([None, "gelu"]),
        dropout_p=rng.choice([0.0, 0.25]),
        optional=_draw_subset(rng, "bias", "residual"),
        rows=rows,
    )


def draw_ridge_case(rng, max_work):
    rows, features, targets, penalties = _draw_sizes(rng, max_work // 300, 100, 300, 200, 5)
    return create_ridge_case(features, targets, penalties, own_alphas=rng.random() < 0.5, rows=rows)


CASE_GENERATORS = [draw_lag_case, draw_conv_case, draw_mix_case, draw_linear_case, draw_ridge_case]


def draw_small_calls(rng, call_count):
    """Yield (case, arguments) for each op in turn, in float64 to tolerate cancellation."""
    for index in range(call_count):
        case = CASE_GENERATORS[index % len(CASE_GENERATORS)](rng, 100_000)
        yield case, case.create_arguments(torch.float64)
