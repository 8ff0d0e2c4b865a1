"""Route selection on a GPU, with a self-check on first use and a fallback on failure."""

import ctypes
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from lagkernels.ops.common import backends
from lagkernels.ops.common.arguments import get_dot_precision
from lagkernels.ops.common.interfaces import Kernel, Options, Problem, RouteError, Tensors

if TYPE_CHECKING:
    from lagkernels.ops.common.dispatch import Op

_TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.5e-2,
}
_TF32_TOLERANCE = 3e-3

# By op, route, device and dtype: why the route is disabled, or None if it passed its self-check.
_failure_reasons: dict[tuple[Any, ...], str | None] = {}


def is_capturing() -> bool:
    """Return whether the current CUDA stream is capturing a graph."""
    return torch.cuda.is_current_stream_capturing()


def _compare_with_reference(
    op: "Op", route: str, device: torch.device, dtypes: Sequence[Any], problem: Problem | None
) -> str | None:
    """Return which result on the sample input exceeds the error bound, or None."""
    assert op.create_sample is not None
    generator = torch.Generator().manual_seed(0)
    sample, options = op.create_sample(problem, generator)
    # An integer tensor is a dropout seed, whose presence depends on the sample's options.
    tensors: list[Any] = [
        t if t is None or not t.is_floating_point() else dtype and t.to(dtype)
        for t, dtype in zip(sample, dtypes, strict=True)
    ]
    needs = [t is not None and t.is_floating_point() for t in tensors]
    leaves: list[Any] = [
        t.detach().double().requires_grad_() if need else t
        for t, need in zip(tensors, needs, strict=True)
    ]
    expected = op.run_reference(leaves, options)
    grad = torch.randn(expected.shape, generator=generator).to(dtypes[0])
    expected.backward(grad.double())

    tensors = [t if t is None else t.to(device) for t in tensors]
    kernel = op.create_kernel(route, op.build_problem(tensors, *options))
    output, saved = kernel.forward(tensors, True)
    gradients = kernel.backward(grad.to(device), tensors, saved, needs)
    results = {"output": (output, expected.detach())} | {
        f"gradient of {name}": (gradient, leaf.grad)
        for name, gradient, leaf in zip(op.tensor_types, gradients, leaves, strict=True)
        if leaf is not None and leaf.requires_grad
    }
    tolerance = _TOLERANCES[dtypes[0]]
    if get_dot_precision(dtypes[0]) == "tf32":
        tolerance = _TF32_TOLERANCE
    for name, (actual, expected_value) in results.items():
        error = (
            math.inf
            if actual is None
            else (actual.cpu() - expected_value).norm() / expected_value.norm()
        )
        if not error <= tolerance:
            return f"its {name} has a relative error of {error:.1e}, above {tolerance:g}"
    return None


def check_route(
    op: "Op", route: str, device: torch.device, dtypes: Sequence[Any], problem: Problem | None
) -> str | None:
    """Run the self-check of a route, once per op, device, dtype and `length_class` of `problem`.

    It compares forward and backward with the float64 reference. During a graph capture it is
    deferred.

    Args:
        op: The op.
        route: The route to check.
        device: The GPU.
        dtypes: The dtype of each of the op's tensors, or None for an omitted one.
        problem: The pending call, if any. The sample input resembles it, so that the check
            compiles kernels that the call needs.

    Returns:
        Why the route is disabled, or None if it is not.

    Raises:
        torch.OutOfMemoryError: If the check runs out of memory, which does not disable the route.
    """
    key = op.name, route, device, dtypes[0]
    check_key = *key, getattr(problem, "length_class", 0)
    if not (check_key in _failure_reasons or _failure_reasons.get(key) or is_capturing()):
        # A new thread has none of the caller's autocast, inference mode, hooks or default device.
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(_compare_with_reference, op, route, device, dtypes, problem)
        error = future.exception()
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        reason = f"{type(error).__name__}: {error}" if error else future.result()
        _failure_reasons[key] = _failure_reasons[check_key] = reason
    return _failure_reasons.get(key)


def check_default_sample(
    op: "Op", route: str, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Return why `route` is unavailable, unsupported or fails `check_route`, or None."""
    assert op.create_sample is not None
    if reason := backends.get_unusable_reason(route, device, dtype):
        return reason
    sample, options = op.create_sample(None, torch.Generator())
    problem = op.build_problem([t if t is None else t.to(device, dtype) for t in sample], *options)
    return problem.get_unsupported_reason(route) or check_route(
        op, route, device, [dtype] * len(sample), None
    )


class _ReferenceKernel:
    """The reference as a kernel: the final fallback, which a compiled graph can call too."""

    def __init__(self, op: "Op", problem: Problem, options: Options) -> None:
        self._op, self._saved_shape, self._options = op, problem.saved_shape, options

    def forward(self, tensors: Tensors, save: bool) -> tuple[Tensor, Tensor | None]:
        output = self._op.run_reference(tensors, self._options).contiguous()
        has_saved = save and self._saved_shape is not None
        return output, output.new_zeros(self._saved_shape or ()) if has_saved else None

    def backward(
        self, grad: Tensor, tensors: Tensors, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        gradients = self._op.compute_reference_gradients(grad, tensors, self._options, needs)
        return [g if g is None else g.contiguous() for g in gradients]


PassRunner = Callable[..., Any]
"""`run_pass(kernel, *batched_tensors)` runs the current pass with these batched tensors."""


class _Selection(NamedTuple):
    route: str
    kernel: Kernel
    expiry_flag: ctypes.c_int


_UNSELECTED = _Selection("", cast(Kernel, None), ctypes.c_int(1))


class RoutedKernel:
    """A kernel that forwards each call to the first working route. Subclasses select differently.

    A `pass_key` identifies the pass: it is `save` in forward, and the tuple `needs` in backward.

    Args:
        op: The op.
        problem: The problem of the call.
        options: The options of the call.
        tensors: The tensors of the call, of which only the device and dtypes are stored.
        routes: The routes that support `problem`, in order of preference.
        is_named: Whether the caller named the one route. Its failure then raises RuntimeError.
    """

    def __init__(
        self,
        op: "Op",
        problem: Any,
        options: Options,
        tensors: Tensors,
        routes: Sequence[str],
        is_named: bool,
    ) -> None:
        assert tensors[0] is not None
        self._op, self._problem, self._routes, self._is_named = op, problem, routes, is_named
        self._device = tensors[0].device
        self._dtypes = [None if t is None else t.dtype for t in tensors]
        self._kernels: dict[str, Kernel] = {
            backends.REFERENCE: _ReferenceKernel(op, problem, options)
        }
        self._selections: dict[Any, _Selection] = {}
        if is_named:  # so that an unknown variant raises its own error
            self._get_kernel(routes[0])

    def forward(self, tensors: Any, save: bool) -> tuple[Tensor, Tensor | None]:
        selection_key = self._get_selection_key(save, tensors[0].is_contiguous())
        route, kernel, expiry_flag = self._selections.get(selection_key, _UNSELECTED)
        if expiry_flag.value:
            route, kernel, _ = self._select_route(
                selection_key,
                lambda kernel, x: kernel.forward((x, *tensors[1:]), save),
                tensors[:1],
                save,
            )
        try:
            return kernel.forward(tensors, save)
        except RouteError as error:
            self._disable_route(route, str(error))
        return self.forward(tensors, save)

    def backward(
        self, grad: Tensor, tensors: Any, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        pass_key = tuple(needs)
        selection_key = self._get_selection_key(
            pass_key, (tensors[0].is_contiguous(), grad.is_contiguous())
        )
        route, kernel, expiry_flag = self._selections.get(selection_key, _UNSELECTED)
        if expiry_flag.value:
            route, kernel, _ = self._select_route(
                selection_key,
                lambda kernel, x, grad, saved: kernel.backward(
                    grad, (x, *tensors[1:]), saved, pass_key
                ),
                (tensors[0], grad, saved),
                pass_key,
            )
        try:
            return kernel.backward(grad, tensors, saved, pass_key)
        except RouteError as error:
            self._disable_route(route, str(error))
        return self.backward(grad, tensors, saved, pass_key)

    def _get_selection_key(self, pass_key: Any, layout: Any) -> Any:
        """Return everything, apart from the problem, that the selection depends on."""
        return is_capturing()

    def _choose_route(
        self, routes: list[str], run_pass: PassRunner, batched_tensors: Tensors, pass_key: Any
    ) -> str:
        """Return one of `routes`, none of which is disabled. The caller runs its self-check."""
        return routes[0]

    def _get_expiry_flag(self, kernel: Kernel) -> ctypes.c_int:
        """Return a flag that, once set, makes the next call select a route again."""
        return ctypes.c_int()

    def _select_route(
        self, selection_key: Any, run_pass: PassRunner, batched_tensors: Tensors, pass_key: Any
    ) -> _Selection:
        route = backends.REFERENCE
        while routes := [r for r in self._routes if not self._report_failure(r)]:
            if self._passes_self_check(
                candidate := self._choose_route(routes, run_pass, batched_tensors, pass_key)
            ):
                route = candidate
                break
        backends.record_route(route)
        kernel = self._get_kernel(route)
        selection = _Selection(route, kernel, self._get_expiry_flag(kernel))
        self._selections[selection_key] = selection
        return selection

    def _get_kernel(self, route: str) -> Kernel:
        if route not in self._kernels:
            self._kernels[route] = self._op.create_kernel(route, self._problem)
        return self._kernels[route]

    def _passes_self_check(self, route: str) -> bool:
        check_route(self._op, route, self._device, self._dtypes, self._problem)
        return not self._report_failure(route)

    def _disable_route(self, route: str, reason: str) -> None:
        _failure_reasons[self._op.name, route, self._device, self._dtypes[0]] = reason
        self._selections.clear()
        self._report_failure(route)

    def _report_failure(self, route: str) -> bool:
        """Return whether `route` is disabled. If so, warn once, or raise for a named route."""
        op_name, _, device, dtype = key = self._op.name, route, self._device, self._dtypes[0]
        reason = _failure_reasons.get(key)
        if reason and self._is_named:
            raise RuntimeError(f"back end {route!r} cannot run: {reason}")
        if reason:
            backends.warn_once(
                f"lagkernels has disabled route {route!r} of the {op_name} op for {dtype} on "
                f"{device}, and uses the next route or the slower PyTorch reference: {reason}",
                key,
            )
        return bool(reason)
