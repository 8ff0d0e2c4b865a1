"""A training step as a CUDA graph, which takes one launch instead of hundreds."""

from collections.abc import Callable

import torch
from torch import Tensor

from lagkernels.ops.lag.fallbacks import count_fallbacks

WARM_UP_STEPS = 3


def supports_cuda_graphs(device: torch.device) -> bool:
    """Return whether a step on `device` can be captured."""
    return device.type == "cuda"


class CudaGraphStep:
    """Wraps a training step, and replays it from a CUDA graph for full batches.

    Every call performs one update. The first `WARM_UP_STEPS` full batches run eagerly, so that
    kernels are compiled and tuned before the capture, as do batches of any other size.

    Args:
        step: Maps window indices [batch] to the loss. It must not synchronize with the device,
            and must read every value that changes between steps from a tensor.
        batch_size: The size of a full batch.
        device: The GPU that `step` runs on.
    """

    def __init__(
        self, step: Callable[[Tensor], Tensor], batch_size: int, device: torch.device
    ) -> None:
        self._step, self._remaining_warm_up_steps = step, WARM_UP_STEPS
        self._batch_indices = torch.empty(batch_size, dtype=torch.int64, device=device)
        # Torch's default stream for captures stays on the device that first used it.
        self._stream = torch.cuda.Stream(device)
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        self._fallback_count = count_fallbacks()

    def __call__(self, batch_indices: Tensor) -> Tensor:
        if len(batch_indices) != len(self._batch_indices):
            return self._step(batch_indices)
        self._batch_indices.copy_(batch_indices)
        if (fallback_count := count_fallbacks()) != self._fallback_count:
            # The FFT route fell back to slow direct sums, so select routes and capture again.
            self._fallback_count, self._captured = fallback_count, None
            self._remaining_warm_up_steps = WARM_UP_STEPS
        if self._remaining_warm_up_steps:
            self._remaining_warm_up_steps -= 1
            return self._run_warm_up_step()
        graph, loss = self._captured = self._captured or self._capture_graph()
        graph.replay()
        return loss.clone()

    def _run_warm_up_step(self) -> Tensor:
        """Run on the capture stream, because cuBLAS allocates a workspace per stream."""
        current_stream = torch.cuda.current_stream(self._batch_indices.device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream):
            loss = self._step(self._batch_indices)
        current_stream.wait_stream(self._stream)
        return loss

    def _capture_graph(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Record one step without executing it."""
        with torch.cuda.device(self._batch_indices.device):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream):
                return graph, self._step(self._batch_indices)
