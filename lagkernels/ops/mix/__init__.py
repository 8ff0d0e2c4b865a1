"""TStruct's basis-mix-softmax-aggregate."""

from typing import Any

from torch import Tensor

from lagkernels.ops.common.dispatch import Op
from lagkernels.ops.common.dropout import draw_seed
from lagkernels.ops.mix import reference
from lagkernels.ops.mix.problem import build_problem, create_sample, find_batch_axes


def _run_reference(tensors: Any, dropout_p: float) -> Tensor:
    values, logits, bases, seed = tensors
    return reference.basis_mix(logits, bases, values, dropout_p=dropout_p, seed=seed)


MIX_OP = Op(
    "mix",
    tensor_types={"values": "Tensor", "logits": "Tensor", "bases": "Tensor", "seed": "Tensor?"},
    option_types={"dropout_p": "float"},
    route_modules={"cpu": "lagkernels.ops.mix.cpu", "triton": "lagkernels.ops.mix.triton"},
    build_problem=build_problem,
    reference=_run_reference,
    find_batch_axes=find_batch_axes,
    create_sample=create_sample,
)


def basis_mix(
    logits: Tensor,
    bases: Tensor,
    values: Tensor,
    *,
    dropout_p: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """Mix the N patches of each row with a weighted sum of K basis matrices.

        dropout(softmax_rows(Σ_k softmax(logits)[k] * bases[k])) @ values

    Args:
        logits: The score of each basis, [..., K].
        bases: [K, N, N].
        values: [..., N, D], with the leading axes of `logits`.
        dropout_p: The dropout probability of the mixing matrix. It applies whenever it is above
            0, with a seed from torch's generator.
        backend: "cpu", "triton" or "reference". None selects the fastest that applies.

    Returns:
        A tensor with the shape, dtype and device of `values`.

    Raises:
        ValueError: For a wrong shape, device or `dropout_p`, or an unknown `backend`.
        TypeError: For a wrong type or dtype.
        RuntimeError: If the named back end cannot run.
    """
    return MIX_OP((values, logits, bases, draw_seed(dropout_p, values)), (dropout_p,), backend)
