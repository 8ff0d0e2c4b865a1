"""The private torch APIs that the package uses, so that a torch upgrade changes one file.

Functions are re-exported without wrappers, because one Python call is a measurable part of a small
op call. python_tests/utils/test_torch_compat.py tests each symbol, and also the private instance
attributes that cannot be re-exported, such as a module's hook dictionaries.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules.module import _has_any_global_hook
from torch.utils import _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

any_requires_grad = torch._C._any_requires_grad
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
get_dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing
get_fp32_precision = torch._C._get_fp32_precision_getter

has_storage = torch._C._has_storage
is_zero_tensor = torch.Tensor._is_zerotensor
make_subclass = torch.Tensor._make_subclass
disabled_torch_function = torch._C._disabled_torch_function_impl

has_any_global_hook: Callable[[], Any] = _has_any_global_hook
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

compute_norms = torch._foreach_norm
add_to_each = torch._foreach_add_
run_fused_adam = torch._fused_adam_

CudaDeviceGuard = torch.cuda._DeviceGuard
enqueue_cuda_sleep: Callable[[int], None] = torch.cuda._sleep
# None in a build of torch without CUDA.
get_raw_cuda_stream = cast(
    Callable[[int], int], getattr(torch._C, "_cuda_getCurrentRawStream", None)
)


def assume_constant_result(function: _Function) -> _Function:
    """Make Dynamo call `function` while it traces, and treat the result as a constant.

    Equivalent to `torch.compiler.assume_constant_result`, which imports Dynamo (over 1 s).
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def remove_autograd_wrappers(function: Any) -> Callable[..., torch.Tensor]:
    """Make the engine call `function.backward` directly, and return the C-level `function.apply`.

    The Python wrappers of both serve transforms, `vjp` and boxed gradients, which `function` must
    not need.
    """
    function._backward_cls.apply = function.backward
    return cast(Callable[..., torch.Tensor], super(torch.autograd.Function, function).apply)


def get_onednn_linear_ops() -> tuple[Any, Any]:
    """Return the op that packs a weight and the linear op. They exist only with oneDNN."""
    return torch.ops.mkldnn._reorder_linear_weight, torch.ops.mkldnn._linear_pointwise


def get_active_flop_registries() -> list[dict[Any, Any]]:
    """Return the formula table of each active `FlopCounterMode`."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    counters = [getattr(mode, "counter", None) for mode in modes]
    return [cast(Any, c).flop_registry for c in counters if hasattr(c, "flop_registry")]


# torch rebinds `forward_ad._current_level`, so it cannot be re-exported. Its readers are here.


def is_forward_ad_active() -> bool:
    """Return whether a forward-mode AD level is open."""
    return forward_ad._current_level >= 0


def is_transforming() -> bool:
    """Return whether a `torch.func` transform or forward-mode AD is active."""
    return are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_tracing() -> bool:
    """Return whether `torch.compile`, export, `jit.trace` or a dispatch mode is active."""
    return is_compiling() or get_dispatch_mode_count() > 0 or is_jit_tracing()


def is_tracing_or_transforming() -> Any:
    """Return a true value unless execution is eager. Inlined, since every op call runs it."""
    return (
        is_dynamo_compiling()
        or get_dispatch_mode_count()
        or is_jit_tracing()
        or are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
