"""Ops on DTensors: each rank runs the op on its own rows, with replicated parameters."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from lagkernels.ops.common.interfaces import Tensors


def run_on_shards(
    run_op: Callable[[Tensors], Tensor],
    tensors: Any,
    batched_indices: Collection[int],
    batch_axis_count: int,
    output_shape: tuple[int, ...],
) -> Tensor:
    """Apply `run_op` to the local shards of `tensors`.

    The first tensor keeps its sharding along its batch axes, and the other batched tensors are
    redistributed to match. Every other axis is gathered. A plain tensor counts as replicated.

    Args:
        run_op: The op, as a function of local tensors.
        tensors: The op's tensor arguments, of which at least one is a DTensor.
        batched_indices: The indices of the tensors that have batch axes.
        batch_axis_count: The number of leading batch axes.
        output_shape: The global shape of the output.

    Returns:
        A DTensor with the batch sharding of the first tensor.
    """
    mesh = next(t.device_mesh for t in tensors if isinstance(t, DTensor))
    replicated = [Replicate()] * mesh.ndim
    row_placements = [
        placement if type(placement) is Shard and placement.dim < batch_axis_count else Replicate()
        for placement in getattr(tensors[0], "placements", replicated)
    ]
    gradient_placements = [
        Partial() if placement.is_shard() else placement for placement in row_placements
    ]

    def get_local_tensor(index: int, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, replicated, run_check=False)
        if index in batched_indices:
            return tensor.redistribute(mesh, row_placements).to_local()
        return tensor.redistribute(mesh, replicated).to_local(grad_placements=gradient_placements)

    output = run_op([t if t is None else get_local_tensor(i, t) for i, t in enumerate(tensors)])
    global_output = output.new_empty(output_shape, device="meta")
    return DTensor.from_local(
        output.contiguous(),
        mesh,
        row_placements,
        shape=global_output.shape,
        stride=global_output.stride(),
    )
