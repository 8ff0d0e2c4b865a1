"""The `torch.library` definitions through which compilers and tracers call an op.

Exported graphs store these names and schemas, so they must not change.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lagkernels.ops.common.arguments import materialize_tensors
from lagkernels.utils.torch_compat import is_forward_ad_active

if TYPE_CHECKING:
    from lagkernels.ops.common.dispatch import Op


def register_op(op: "Op", run_backward: Callable[..., Any]) -> tuple[Any, Any]:
    """Define `torch.ops.lagkernels.NAME` and `NAME_backward`.

    Args:
        op: The op, which provides the name, the argument types and the kernels.
        run_backward: The autograd formula, `dispatch.run_backward`.

    Returns:
        The forward overload, `(*tensors, *options, backend, save) -> (output, saved)`, and the
        backward overload, `(grad, saved, needs, *tensors, *options, backend) -> gradients`.
    """
    tensor_count = len(op.tensor_types)

    def compute_output(*args: Any) -> tuple[Tensor, Tensor]:
        tensors, options, (backend, save) = args[:tensor_count], args[tensor_count:-2], args[-2:]
        if is_forward_ad_active():
            raise RuntimeError(
                f"a traced graph's {op.name} op has no forward-mode derivative; use the "
                "model itself, or trace it with backend='reference'"
            )
        kernel, _ = op.get_cache_entry(tensors, options, backend)
        output, saved = kernel.forward(materialize_tensors(tensors), save)
        return output, output.new_empty(0) if saved is None else saved

    def create_fake_output(*args: Any) -> tuple[Tensor, Tensor]:
        problem = op.build_problem(args[:tensor_count], *args[tensor_count:-2])
        saved_shape = problem.saved_shape if args[-1] else None
        return args[0].new_empty(problem.shape), args[0].new_empty(saved_shape or 0)

    def compute_gradients(grad: Tensor, saved: Tensor | None, needs: list[bool], *args: Any) -> Any:
        tensors, options, backend = args[:tensor_count], args[tensor_count:-1], args[-1]
        gradients = op.run_backward_kernel(grad, saved, needs, tensors, options, backend)
        # A registered op must not return one of its inputs.
        return [g.clone() if g is grad else g for g in gradients if g is not None]

    def create_fake_gradients(grad: Tensor, saved: Any, needs: list[bool], *args: Any) -> Any:
        return [t.new_empty(t.shape) for t, need in zip(args, needs, strict=False) if need]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.call = op, inputs[tensor_count:-2], inputs[-2]
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[1], *inputs[:tensor_count])

    argument_types = op.tensor_types | op.option_types
    arguments = ", ".join(f"{type_name} {name}" for name, type_name in argument_types.items())
    forward_name, backward_name = f"lagkernels::{op.name}", f"lagkernels::{op.name}_backward"
    torch.library.define(
        forward_name, f"({arguments}, str? backend, bool save) -> (Tensor, Tensor)"
    )
    torch.library.define(
        backward_name,
        f"(Tensor grad, Tensor? saved, bool[] needs, {arguments}, str? backend) -> Tensor[]",
    )
    torch.library.impl(forward_name, "default", compute_output)
    torch.library.impl(backward_name, "default", compute_gradients)
    torch.library.register_fake(forward_name, create_fake_output)
    torch.library.register_fake(backward_name, create_fake_gradients)
    torch.library.register_autograd(forward_name, run_backward, setup_context=setup_context)
    return (
        getattr(torch.ops.lagkernels, op.name).default,
        getattr(torch.ops.lagkernels, f"{op.name}_backward").default,
    )
