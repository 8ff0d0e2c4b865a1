"""Times the host's overhead per call on each GPU route, with a fake driver and no GPU.

    python -m benchmarks.scripts.launch_cost

Torch's own overhead is subtracted: the allocation of the results and, with backward, an autograd
function that computes nothing.
"""

import os
import timeit
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"  # so that Triton's routes take CPU tensors

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from lagkernels import lag_maps
from lagkernels.ops.common import routing
from lagkernels.ops.lag import autotune
from python_tests.support import cuda_on_host
from python_tests.support.cases import create_lag_case

CALL_COUNT, REPEAT_COUNT = 50, 300


class BareFunction(torch.autograd.Function):
    """Allocates the results and computes nothing."""

    @staticmethod
    def forward(ctx, *tensors):
        ctx.save_for_backward(*tensors)
        return torch.empty_like(tensors[0])

    @staticmethod
    def backward(ctx, grad):
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def run_bare_function(x, *parameters):
    return BareFunction.apply(x, *parameters) if x.requires_grad else torch.empty_like(x)


def time_directions(function, tensors):
    """Return the minimum microseconds of forward, and of forward with backward."""
    leaves, grad = [t.detach().requires_grad_() for t in tensors], torch.empty_like(tensors[0])
    calls = lambda: function(*tensors), lambda: torch.autograd.grad(function(*leaves), leaves, grad)
    return [
        min(timeit.repeat(call, number=CALL_COUNT, repeat=REPEAT_COUNT)) / CALL_COUNT * 1e6
        for call in calls
    ]


def install_fakes(patch):
    cuda_on_host.install_emulator()
    cuda_on_host.prefer_gpu_routes(patch)
    cuda_on_host.skip_kernels()
    compiled = SimpleNamespace(run=lambda *_: None, function=0, packed_metadata=())
    patch.setattr(InterpretedFunction, "__getitem__", lambda *_: lambda *_, **__: compiled)
    patch.setattr(routing, "check_route", lambda *_: None)
    patch.setattr(torch, "matmul", lambda *_, **__: None)
    patch.setattr(torch, "addmm", lambda *_, **__: None)


def main():
    install_fakes(patch := pytest.MonkeyPatch())
    print("| route | forward, µs | with backward, µs |\n| --- | ---: | ---: |")
    for row_count, route in enumerate(autotune.GPU_ROUTES, 8):  # a new shape selects a route
        patch.setattr(autotune.AutotunedKernel, "_choose_route", lambda *_, route=route: route)
        case = create_lag_case(96, 96, maps=(2, 2), rows=row_count)
        tensors = list(case.create_arguments(torch.bfloat16, grad=False).values())
        bare_forward, bare_backward = time_directions(run_bare_function, tensors)
        forward, backward = time_directions(lag_maps, tensors)
        print(f"| `{route}` | {forward - bare_forward:.1f} | {backward - bare_backward:.1f} |")


if __name__ == "__main__":
    main()
