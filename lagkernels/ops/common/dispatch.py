"""The call path from a public function to a kernel, with autograd.

A call takes the cheapest path that is valid for it:

    under vmap, jvp and other transforms    the reference
    while exported to ONNX                  the reference
    while compiled, exported or traced      the registered op
    when a gradient is needed               an autograd.Function on the kernel
    otherwise                               the kernel

The registered op could handle the last two cases, but it doubles the cost of a small call. It
cannot handle the first: `jvp` through a custom op returns zeros.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lagkernels.ops.common import backends
from lagkernels.ops.common.arguments import apply_autocast, materialize_tensors, validate_tensors
from lagkernels.ops.common.flop_counts import register_flop_formulas
from lagkernels.ops.common.interfaces import Kernel, Options, Problem, Tensors
from lagkernels.ops.common.registration import register_op
from lagkernels.ops.common.routing import RoutedKernel
from lagkernels.utils.graph_capture import is_exporting_onnx
from lagkernels.utils.torch_compat import (
    any_requires_grad,
    has_storage,
    is_any_autocast_enabled,
    is_jit_tracing,
    is_tracing,
    is_tracing_or_transforming,
    is_transforming,
    remove_autograd_wrappers,
)

try:
    from lagkernels._native import build_signature
except ImportError:  # `backends` reports the cause

    def build_signature(*tensors: object) -> bytes | None:
        """Return no signature, so that every call is validated."""
        return None


CacheKey = tuple[Any, ...]
CacheEntry = tuple[Kernel, Problem]

_BASE_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_MAX_CACHE_ENTRIES = 256
_ops: list["Op"] = []


@dataclasses.dataclass(slots=True)
class _EagerCall:
    """What eager calls with one cache key share."""

    op: "Op"
    options: Options
    backend: str | None
    kernel: Kernel
    backward_signature: bytes | None = None
    """The signature of (output, saved, *tensors), which the first forward pass sets."""


def _has_dtensor(tensors: Tensors) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # a DTensor implies this slow import
    return module is not None and any(isinstance(t, module.DTensor) for t in tensors)


def _expand_gradients(gradients: Sequence[Tensor], needs: Sequence[bool]) -> Tensors:
    """Insert None for each argument that needs no gradient."""
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]


@contextlib.contextmanager
def record_routes() -> Iterator[set[str]]:
    """Record the routes that run inside the block.

    Yields:
        A set that receives each route's name, such as "cpu", "triton:dense" or "reference".
    """
    routes: set[str] = set()
    backends.route_recorders.append(routes)
    for op in _ops:  # a route is recorded when it is selected, which adds no cost to cached calls
        op._cache.clear()
    try:
        yield routes
    finally:
        backends.route_recorders[:] = [r for r in backends.route_recorders if r is not routes]


class Op:
    """An op with tensor arguments, constant options and one output.

    Args:
        name: The op's name in `torch.ops.lagkernels`.
        tensor_types: The schema type of each tensor argument, "Tensor" or "Tensor?", by name.
        option_types: The schema type of each option, by name.
        route_modules: For each route, in order of preference, the module whose
            `create_kernel(problem, variants)` implements it. It is imported on first use. An
            unlisted route such as "cpu:avx2:fft" goes to its back end's module, with the
            variants ["avx2", "fft"].
        build_problem: `(tensors, *options) -> Problem`, which validates the shapes.
        reference: `(tensors, *options) -> output`, in plain PyTorch.
        find_batch_axes: `(tensors, *options) -> (indices of the batched tensors, axis count)`.
        create_sample: `(problem or None, generator) -> (float32 tensors, options)`, the input of
            a GPU route's self-check.
        router: The class that selects among the GPU routes when no back end is named.
        upcasts_half: Whether the op has no half-precision kernels. It then computes in float32, and
            under autocast also returns float32.
    """

    def __init__(
        self,
        name: str,
        *,
        tensor_types: dict[str, str],
        option_types: dict[str, str],
        route_modules: Mapping[str, str],
        build_problem: Callable[..., Problem],
        reference: Callable[..., Tensor],
        find_batch_axes: Callable[..., tuple[tuple[int, ...], int]],
        create_sample: Callable[..., tuple[Tensors, Options]] | None = None,
        router: type[RoutedKernel] = RoutedKernel,
        upcasts_half: bool = False,
    ) -> None:
        self.name, self.tensor_types, self.option_types = name, tensor_types, option_types
        self.route_modules, self.routes = route_modules, tuple(route_modules)
        self.build_problem, self.create_sample, self.upcasts_half = (
            build_problem,
            create_sample,
            upcasts_half,
        )
        self._reference, self._find_batch_axes, self._router = reference, find_batch_axes, router
        # An `_EagerCall` for each key of `__call__`, and a `CacheEntry` for each other key.
        self._cache: dict[CacheKey, Any] = {}
        self._forward_op, self._backward_op = register_op(self, run_backward)
        register_flop_formulas(name)
        _ops.append(self)

    def __call__(self, tensors: Tensors, options: Options, backend: str | None) -> Tensor:
        """Run the op. An eager call with cached shapes, dtypes and device skips validation."""
        if is_tracing_or_transforming() or is_any_autocast_enabled():
            return self._dispatch_call(tensors, options, backend)
        key = build_signature(*tensors), options, backend
        call: _EagerCall | None = self._cache.get(key)
        if call is None:
            return self._dispatch_call(tensors, options, backend, key if key[0] else ())
        if any_requires_grad(*tensors) and torch.is_grad_enabled():
            return _apply_kernel_function(*tensors, call)
        return call.kernel.forward(tensors, False)[0]

    def _dispatch_call(
        self, tensors: Tensors, options: Options, backend: str | None, key: CacheKey = ()
    ) -> Tensor:
        """Validate the arguments and take any of the paths. Dynamo traces this."""
        tensors, is_autocast = apply_autocast(tensors, self.upcasts_half)
        first = validate_tensors(self.tensor_types, tensors, is_autocast)
        if self.upcasts_half and first.dtype.itemsize == 2:
            upcast = [t if t is None else t.float() for t in tensors]
            return self._dispatch_call(upcast, options, backend).to(first.dtype)
        problem = self.build_problem(tensors, *options)
        has_base_types = all(t is None or type(t) in _BASE_TENSOR_TYPES for t in tensors)
        if not has_base_types and _has_dtensor(tensors):
            from lagkernels.ops.common.sharding import run_on_shards

            return run_on_shards(
                lambda local_tensors: self._dispatch_call(local_tensors, options, backend),
                tensors,
                *self._find_batch_axes(tensors, *options),
                problem.shape,
            )
        if not self._find_routes(problem, first, backend) or is_transforming():
            self._report_reference(backend, first)
            return self.run_reference(tensors, options)
        needs_grad = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in tensors
        )
        if is_tracing() or not has_base_types:
            if is_exporting_onnx():
                return self.run_reference(tensors, options)
            register_flop_formulas(self.name)
            # `jit.trace` requires the same graph with and without gradients.
            save = needs_grad and (is_compiling() or not is_jit_tracing())
            return cast(Tensor, self._forward_op(*tensors, *options, backend, save)[0])
        tensors = materialize_tensors(tensors)
        kernel, _ = self.get_cache_entry(tensors, options, backend)
        call = _EagerCall(self, options, backend, kernel)
        if key:
            self._store_cache_entry(key, call)
        if needs_grad:
            return _apply_kernel_function(*tensors, call)
        return kernel.forward(tensors, False)[0]

    def _find_routes(self, problem: Problem, first: Tensor, backend: str | None) -> list[str]:
        """Return the routes that support this call. If there are none, the reference runs."""
        usable = backends.find_routes(self.name, self.routes, backend, first.device, first.dtype)
        routes = [route for route in usable if not problem.get_unsupported_reason(route)]
        if usable and not routes:
            if backend is not None:
                reason = problem.get_unsupported_reason(backend)
                raise RuntimeError(f"back end {backend!r} cannot run: {reason}")
            # A traced size is symbolic, and cannot be formatted.
            reason = (
                "the sizes exceed its limits"
                if is_compiling()
                else problem.get_unsupported_reason(usable[0])
            )
            backends.warn_of_reference(
                self.name, f"route {usable[0]!r} cannot run: {reason}", "size"
            )
        return routes

    def _report_reference(self, backend: str | None, first: Tensor) -> None:
        if first.is_meta:
            return
        backends.record_route(backends.REFERENCE)
        if backend not in (None, backends.REFERENCE):
            backends.warn_of_reference(
                self.name,
                f"back end {backend!r} has no kernel for vmap, forward-mode derivatives or "
                "double backward",
            )

    def create_kernel(self, route: str, problem: Problem) -> Kernel:
        """Return a new kernel of `route` for `problem`.

        Raises:
            ValueError: If the back end has no such variant.
        """
        backend, *variants = route.split(":")
        module = import_module(self.route_modules.get(route) or self.route_modules[backend])
        return cast(Kernel, module.create_kernel(problem, variants))

    def get_cache_entry(
        self, tensors: Tensors, options: Options, backend: str | None
    ) -> CacheEntry:
        """Return the kernel and the problem of a call, creating them on a cache miss.

        Raises:
            RuntimeError: If no route supports the tensors, as when a traced graph is called with
                another dtype or device.
        """
        key = (
            *(t if t is None else (t.shape, t.dtype, t.device) for t in tensors),
            options,
            backend,
        )
        if entry := self._cache.get(key):
            return cast(CacheEntry, entry)
        first = validate_tensors(self.tensor_types, tensors, allows_float32_parameters=True)
        problem = self.build_problem(tensors, *options)
        routes = self._find_routes(problem, first, backend)
        if not routes:
            raise RuntimeError(
                f"this graph contains a fused {self.name} op, which has no kernel for these "
                f"{first.dtype} tensors on {first.device}; trace it again with such tensors"
            )
        if backends.get_backend_name(routes[0]) == "cpu":
            kernel = self.create_kernel(routes[0], problem)
            backends.record_route(routes[0])
        else:
            router = self._router if backend is None else RoutedKernel
            kernel = router(self, problem, options, tensors, routes, is_named=backend is not None)
        self._store_cache_entry(key, entry := (kernel, problem))
        return entry

    def _store_cache_entry(self, key: CacheKey, entry: CacheEntry | _EagerCall) -> None:
        if len(self._cache) >= _MAX_CACHE_ENTRIES:
            self._cache.clear()
        self._cache[key] = entry

    def run_reference(self, tensors: Tensors, options: Options) -> Tensor:
        """Return the reference's output, accumulated in float32 or wider like the kernels'."""
        first = cast(Tensor, tensors[0])
        dtype = torch.promote_types(first.dtype, torch.float32)
        upcast = [t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors]
        if first.is_meta:  # a device type that autocast rejects
            return self._reference(upcast, *options).to(first.dtype)
        with torch.autocast(first.device.type, enabled=False):
            return self._reference(upcast, *options).to(first.dtype)

    def compute_reference_gradients(
        self, grad: Tensor, tensors: Tensors, options: Options, needs: Sequence[bool]
    ) -> Tensors:
        """Return the gradients as `Kernel.backward` does, but differentiable and batchable."""

        def compute_output(*primals: Tensor) -> Tensor:
            remaining = iter(primals)
            merged = [
                next(remaining) if need else t for t, need in zip(tensors, needs, strict=True)
            ]
            return self.run_reference(merged, options)

        primals = [t for t, need in zip(tensors, needs, strict=True) if need]
        return _expand_gradients(torch.func.vjp(compute_output, *primals)[1](grad), needs)

    def run_backward_kernel(
        self,
        grad: Tensor,
        saved: Tensor | None,
        needs: Sequence[bool],
        tensors: Any,
        options: Options,
        backend: str | None,
    ) -> Tensors:
        """Validate `grad` and `saved`, and return the result of `Kernel.backward`.

        Raises:
            RuntimeError: If `grad` or `saved` does not match `tensors`, as after
                `module.double()` or a saved-tensor hook between the two passes.
        """
        kernel, problem = self.get_cache_entry(tensors, options, backend)
        tensors = materialize_tensors(tensors)
        if saved is None or saved.numel() == 0:  # as in a graph traced without gradients
            saved = None if problem.saved_shape is None else kernel.forward(tensors, True)[1]
        first = tensors[0]
        for t, shape in (grad, problem.shape), (saved, problem.saved_shape):
            if t is not None and (t.shape, t.dtype, t.device) != (shape, first.dtype, first.device):
                raise RuntimeError(
                    f"the tensors that the {self.name} op saved have changed shape, dtype or "
                    "device since its forward pass"
                )
        grad, saved = materialize_tensors((grad, saved))
        return kernel.backward(grad, tensors, saved, needs)


def run_backward(ctx: Any, grad: Tensor | None, _: None = None) -> tuple[Tensor | None, ...]:
    """The autograd formula of every registered op.

    Args:
        ctx: Has `saved_tensors` (saved, *tensors) and `call` (op, options, backend). The tensors
            are the first inputs of the forward pass.
        grad: The gradient of the output.

    Returns:
        A gradient or None for each input of the forward pass.
    """
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    return _dispatch_backward(grad, ctx.saved_tensors, ctx.needs_input_grad, *ctx.call)


def _dispatch_backward(
    grad: Tensor,
    saved_tensors: Tensors,
    needs: Sequence[bool],
    op: Op,
    options: Options,
    backend: str | None,
) -> tuple[Tensor | None, ...]:
    """Validate the arguments of a backward pass and take any of the paths."""
    saved, *tensors = saved_tensors
    needs, padding = needs[: len(tensors)], (None,) * (len(needs) - len(tensors))
    # Grad mode is enabled here only for double backward. A batched gradient has no storage.
    is_eager = not (torch.is_grad_enabled() or is_tracing_or_transforming())
    if is_eager and build_signature(grad, *saved_tensors):
        gradients = op.run_backward_kernel(grad, saved, needs, tensors, options, backend)
    elif torch.is_grad_enabled() or is_transforming() or not (is_compiling() or has_storage(grad)):
        op._report_reference(backend, grad)
        gradients = op.compute_reference_gradients(grad, tensors, options, needs)
    else:
        gradients = op._backward_op(grad, saved, list(needs), *tensors, *options, backend)
        gradients = _expand_gradients(gradients, needs)
    return *gradients, *padding


class _KernelFunction(torch.autograd.Function):
    # No `setup_context`: with it, `apply` costs three times as much.
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        tensors = inputs[:-1]
        call: _EagerCall = inputs[-1]
        ctx.call = call
        output, saved = call.kernel.forward(tensors, True)
        if call.backward_signature is None:
            call.backward_signature = build_signature(output, saved, *tensors) or b""
        ctx.save_for_backward(saved, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, saved_tensors, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        if (
            torch.is_grad_enabled()
            or is_tracing_or_transforming()
            or build_signature(grad, *saved_tensors) != call.backward_signature
            or grad.is_neg()
        ):
            return _dispatch_backward(
                grad, saved_tensors, needs, call.op, call.options, call.backend
            )
        return *call.kernel.backward(grad, saved_tensors[1:], saved_tensors[0], needs[:-1]), None


_apply_kernel_function = remove_autograd_wrappers(_KernelFunction)
