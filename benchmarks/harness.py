"""Timing and autograd helpers for all benchmarks."""

import math
import statistics
import time

import pytest
import torch

# Implementations alternate, so that load on a shared machine does not affect only one of them.
REPETITIONS = range(1 if torch.cuda.is_available() else 3)
# In seconds. Each threshold that the first round stays below adds one round.
_EXTRA_ROUND_THRESHOLDS = 10, 3, 3, 0.2, 0.2, *[0.02] * 4


def parametrize_implementations(names):
    """Return a decorator that parametrises `implementation`, and marks the one named "compiled"."""
    parameters = [
        pytest.param(name, marks=pytest.mark.torch_compile if name == "compiled" else ())
        for name in names
    ]
    return pytest.mark.parametrize("implementation", parameters)


def create_autograd_call(function, tensors, grad):
    """Return a function without arguments that gives `function`'s results by name.

    Args:
        function: Takes the values of `tensors` by position.
        tensors: The inputs by name.
        grad: The output gradient, or None for forward only. With it, the results include each
            input's gradient beside "output".
    """
    if grad is None:
        values = list(tensors.values())
        return lambda: {"output": function(*values)}
    leaves = [t.detach().requires_grad_() for t in tensors.values()]

    def run_forward_backward():
        out = function(*leaves)
        gradients = torch.autograd.grad(out, leaves, grad)
        return {"output": out, **dict(zip(tensors, gradients, strict=True))}

    return run_forward_backward


def create_baseline_step(forecast, compute_loss, model, windows, recipe, capturable=False):
    """Return a training step in plain PyTorch with fused Adam: batch indices -> loss."""
    optimiser = torch.optim.Adam(
        model.parameters(),
        recipe.learning_rate,
        weight_decay=recipe.weight_decay,
        fused=True,
        capturable=capturable,
    )

    def run_step(batch_indices):
        x, y = windows.gather_batch(batch_indices)
        with torch.autocast(
            x.device.type, torch.bfloat16, x.is_cuda and recipe.mixed_precision, not capturable
        ):
            loss = compute_loss(forecast(x), y)
        loss.backward()
        if recipe.max_gradient_norm < math.inf:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_gradient_norm)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return run_step


def measure_median_times(calls):
    """Return the median seconds per call, by name. `calls` alternate, for 1 ms or more each."""

    def time_calls(call, call_count):
        start_time = time.perf_counter()
        for _ in range(call_count):
            call()
        return (time.perf_counter() - start_time) / call_count

    # The first round warms up, and counts only if it is too long to repeat.
    seconds = {name: time_calls(call, 1) for name, call in calls.items()}
    total_seconds, samples = sum(seconds.values()), {name: [] for name in calls}
    for _ in range(sum(total_seconds < threshold for threshold in _EXTRA_ROUND_THRESHOLDS)):
        peer_seconds = min(value for name, value in seconds.items() if name != "lagkernels")
        for name, call in calls.items():
            is_contender = name == "lagkernels" or seconds[name] < 3 * peer_seconds + 0.005
            if is_contender or not samples[name]:
                samples[name].append(time_calls(call, max(1, round(1e-3 / seconds[name]))))
                seconds[name] = statistics.median(samples[name])
    return seconds
