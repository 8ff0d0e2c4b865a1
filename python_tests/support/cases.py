"""The ops, sample calls and back ends that the contract suite runs over.

A new op adds its cases to CASES, and the whole suite runs on them.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import pytest
import torch

import lagkernels
from lagkernels import _native, reference
from lagkernels.ops.lag.autotune import GPU_ROUTES
from lagkernels.ops.linear import LINEAR_OP
from lagkernels.ops.mix import MIX_OP

HAS_GPU = torch.cuda.is_available()


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of an op.

    The `batched_names` arguments have a leading axis of size `rows`. They include the first
    argument, which determines the output's dtype.
    """

    name: str
    op: Callable
    oracle: Callable
    create_sample: Callable  # rows -> {argument name: tensor}
    create_registered_call: (
        Callable  # (tensors by name, backend) -> a torch.ops overload and its arguments
    )
    rows: int
    batched_names: tuple[str, ...]
    cpu_routes: tuple[str, ...] = ()
    gpu_target_ids: tuple[str, ...] = ("triton",)  # the ids of its GPU targets
    upcasts_half: bool = False  # returns float32 under autocast
    nonblocking_options: dict = dataclasses.field(default_factory=dict)  # no raise, no sync

    def create_arguments(self, dtype=torch.float32, device="cpu", rows=None, grad=True):
        tensors = self.create_sample(self.rows if rows is None else rows)
        return {name: t.to(device, dtype).requires_grad_(grad) for name, t in tensors.items()}


@dataclasses.dataclass(frozen=True)
class Target:
    """A back end, and the device and default dtype to test it on."""

    backend: str | None
    device: str = "cpu"
    dtype: torch.dtype = torch.float32  # for tests that are not parametrised by dtype

    @property
    def is_interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    @property
    def is_simulated(self):
        """Whether a GPU kernel runs on the CPU, interpreted or emulated."""
        return str(self.backend).startswith(("cuda", "triton")) and self.device == "cpu"

    def bind_op(self, case, **options):
        return functools.partial(case.op, backend=self.backend, **options)


@contextlib.contextmanager
def use_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextlib.contextmanager
def use_deterministic_algorithms():
    was_enabled = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled)


def create_lag_case(
    lookback,
    horizon,
    *,
    maps=None,
    channels=None,
    activation=None,
    optional=("alpha", "beta", "bias"),
    rows=19,
):
    """`maps` is (N, M) for `lag_maps`, or None for `lag_linear`."""
    channel_shape = (channels,) if channels else ()
    maps_in, maps_out = ((maps[0],), (maps[1],)) if maps else ((), ())
    pair_shape = (*channel_shape, *maps_out, *maps_in)
    fan_in = lookback * (maps[0] if maps else 1)

    def create_sample(rows):
        tensors = {
            "x": torch.randn(rows, *channel_shape, *maps_in, lookback),
            "k": torch.randn(*pair_shape, lookback + horizon - 1) / fan_in**0.5,
            "alpha": torch.rand(*pair_shape, horizon) + 0.5,
            "beta": torch.rand(*pair_shape, lookback) + 0.5,
            "bias": torch.randn(*channel_shape, *maps_out, horizon),
        }
        return {name: t for name, t in tensors.items() if name in ("x", "k", *optional)}

    def create_registered_call(tensors, backend):
        ordered_tensors = [tensors.get(name) for name in ("x", "k", "alpha", "beta", "bias")]
        return torch.ops.lagkernels.lag.default, (
            *ordered_tensors,
            bool(maps),
            activation,
            backend,
            True,
        )

    function, options = ("lag_maps", {"activation": activation}) if maps else ("lag_linear", {})
    details = [
        maps and f"{maps[0]}to{maps[1]}maps",
        channels and f"{channels}variables",
        activation,
    ]
    return Case(
        name="-".join([function, f"{lookback}to{horizon}", *filter(None, details)]),
        op=functools.partial(getattr(lagkernels, function), **options),
        oracle=functools.partial(getattr(reference, function), **options),
        create_sample=create_sample,
        create_registered_call=create_registered_call,
        rows=rows,
        batched_names=("x",),
        cpu_routes=("fft", "dense", "thin"),
        gpu_target_ids=(*GPU_ROUTES, *(f"{route}-on-host" for route in GPU_ROUTES), "routed"),
    )


def create_conv_case(channels, length, tap_count, *, has_bias=True, rows=19):
    def create_sample(rows):
        tensors = {
            "x": torch.randn(rows, channels, length),
            "k": torch.randn(channels, tap_count) / tap_count**0.5,
        }
        return tensors | ({"bias": torch.randn(channels)} if has_bias else {})

    def create_registered_call(tensors, backend):
        x, k, bias = map(tensors.get, ("x", "k", "bias"))
        if not x.is_cpu:  # where it runs as the lag op
            k = torch.nn.functional.pad(k, (length - 1, length - tap_count)).detach()
            return torch.ops.lagkernels.lag.default, (x, k, *[None] * 3, False, None, backend, True)
        return torch.ops.lagkernels.conv.default, (x, k, bias, backend, True)

    return Case(
        name=f"causal_conv-{channels}x{length}x{tap_count}",
        op=lagkernels.causal_conv,
        oracle=reference.causal_conv,
        create_sample=create_sample,
        create_registered_call=create_registered_call,
        rows=rows,
        batched_names=("x",),
        cpu_routes=("fft", "direct"),
        gpu_target_ids=("cuda", "routed"),
    )


def create_mix_case(bases, patches, width, *, dropout_p=0.0, rows=19):
    """With dropout, the seed is fixed, so that every route and device has the same mask."""

    def create_sample(rows):
        return {
            "values": torch.randn(rows, patches, width),
            "logits": torch.randn(rows, bases),
            "bases": torch.randn(bases, patches, patches),
        }

    def create_seed(values):
        return values.new_full((), 0x1234_5678_9ABC_DEF1, dtype=torch.int64) if dropout_p else None

    def run_op(values, logits, bases, backend=None):
        if not dropout_p:
            return lagkernels.basis_mix(logits, bases, values, backend=backend)
        return MIX_OP((values, logits, bases, create_seed(values)), (dropout_p,), backend)

    def run_oracle(values, logits, bases):
        return reference.basis_mix(
            logits, bases, values, dropout_p=dropout_p, seed=create_seed(values)
        )

    def create_registered_call(tensors, backend):
        arguments = *tensors.values(), create_seed(tensors["values"]), dropout_p, backend, True
        return torch.ops.lagkernels.mix.default, arguments

    name = f"basis_mix-{bases}x{patches}x{width}" + "-dropout" * bool(dropout_p)
    return Case(
        name,
        run_op,
        run_oracle,
        create_sample,
        create_registered_call,
        rows,
        batched_names=("values", "logits"),
    )


def create_linear_case(inputs, outputs, *, activation=None, dropout_p=0.0, optional=(), rows=19):
    """The models' own fused layer, which is outside the contract. The seed is fixed here too."""

    def create_sample(rows):
        tensors = {
            "x": torch.randn(rows, inputs),
            "weight": torch.randn(outputs, inputs) / inputs**0.5,
            "bias": torch.randn(outputs),
            "residual": torch.randn(rows, outputs),
        }
        return {name: t for name, t in tensors.items() if name in ("x", "weight", *optional)}

    def run_op(x, weight, bias=None, residual=None, backend=None):
        seed = torch.tensor(7) if dropout_p else None
        return LINEAR_OP((x, weight, bias, residual, seed), (activation, dropout_p), backend)

    oracle = functools.partial(run_op, backend="reference")
    return Case(
        f"linear-{inputs}to{outputs}",
        run_op,
        oracle,
        create_sample,
        None,
        rows,
        batched_names=("x",),
    )


def create_ridge_case(features, targets, penalties, *, own_alphas=False, rows=19):
    """Condition numbers are about 3, so the contract's tolerances hold as they stand."""

    def create_sample(rows):
        x = torch.randn(rows, features, 2 * features) / (4 * features) ** 0.5
        return {
            "gram": x @ x.mT + 0.5 * torch.eye(features),
            "rhs": torch.randn(rows, features, targets),
            "alphas": torch.rand((rows, penalties) if own_alphas else (penalties,)),
        }

    def create_registered_call(tensors, backend):
        return torch.ops.lagkernels.ridge.default, (*tensors.values(), True, backend, True)

    return Case(
        name=f"ridge_solve-{penalties}x{features}x{targets}" + "-own" * own_alphas,
        op=lagkernels.ridge_solve,
        oracle=reference.ridge_solve,
        create_sample=create_sample,
        create_registered_call=create_registered_call,
        rows=rows,
        batched_names=("gram", "rhs", "alphas") if own_alphas else ("gram", "rhs"),
        cpu_routes=("lanes", "blocked"),
        gpu_target_ids=("cuda", "cuda-on-host"),
        upcasts_half=True,
        nonblocking_options={"check": False},
    )


# Together these cover every feature of their op. Every contract test runs on them.
TYPICAL_CASES = [
    create_lag_case(37, 29),
    create_lag_case(21, 34, maps=(2, 3), channels=2, activation="gelu"),
    create_mix_case(3, 11, 21, dropout_p=0.3),
    create_ridge_case(14, 6, 4),
    create_conv_case(3, 70, 66),
]

# The smallest sizes, for tests with very many rows.
NARROW_CASES = [
    create_lag_case(3, 2, maps=(1, 2), activation="gelu"),
    create_mix_case(2, 2, 3, dropout_p=0.3),
    create_ridge_case(2, 1, 1, own_alphas=True),
    create_conv_case(1, 3, 2),
]

CASES = [
    *TYPICAL_CASES,
    create_lag_case(1, 1),
    create_lag_case(1, 97, optional=()),
    create_lag_case(97, 1, optional=("beta",)),
    create_lag_case(96, 96, channels=3, rows=1),
    create_lag_case(131, 70, maps=(3, 1), optional=("alpha",), rows=133),
    create_lag_case(13, 150, maps=(1, 4), activation="gelu", optional=("bias",)),
    create_conv_case(1, 1, 1, has_bias=False),
    create_conv_case(17, 1201, 5, rows=2),
    create_mix_case(1, 1, 1),
    create_mix_case(4, 15, 128),
    create_mix_case(32, 30, 7, rows=3),
    create_mix_case(5, 64, 150, dropout_p=0.1, rows=2),
    create_ridge_case(1, 1, 1),
    create_ridge_case(97, 24, 2, own_alphas=True, rows=3),
    create_ridge_case(48, 131, 1, rows=1),
]


def _create_gpu_target(route, device, suffix=""):
    dtype = torch.bfloat16 if route == "cuda:tensor_core" else torch.float32
    name = (route or "routed") + suffix
    return pytest.param(Target(route, device, dtype), id=name, marks=pytest.mark.triton)


_TRITON_TARGET = _create_gpu_target("triton", "cuda" if HAS_GPU else "cpu")
_GPU_TARGETS = [
    _TRITON_TARGET,
    *(_create_gpu_target(route, "cuda") for route in (*GPU_ROUTES, None) if route != "triton"),
]
# See cuda_on_host.py.
_EMULATED_TARGETS = [
    _TRITON_TARGET,
    *(_create_gpu_target(r, "cpu", "-on-host") for r in GPU_ROUTES if r.startswith("cuda")),
]


def _create_cpu_targets(*backends):
    return [pytest.param(Target(backend), id=backend) for backend in backends]


BACKEND_TARGETS = [*_create_cpu_targets("reference", "cpu"), _TRITON_TARGET]

_CPU_BACKENDS = [f"cpu:{name}" for name in _native.get_instruction_sets()]

# One target per implementation: each instruction set that this machine supports, which
# `parametrize_cases` expands into its routes.
KERNEL_TARGETS = [*_create_cpu_targets("reference", *_CPU_BACKENDS), _TRITON_TARGET]


def _expand_target(case, target):
    """Return the routes that `target` represents for `case`: all GPU routes for Triton's."""
    if target is _TRITON_TARGET:
        return [
            t
            for t in (_GPU_TARGETS if HAS_GPU else _EMULATED_TARGETS)
            if t.id in case.gpu_target_ids
        ]
    if target.id in _CPU_BACKENDS and case.cpu_routes:
        return _create_cpu_targets(*(f"{target.id}:{route}" for route in case.cpu_routes))
    return [target]


def get_kernel_targets(case):
    return [
        target
        for generic_target in KERNEL_TARGETS
        for target in _expand_target(case, generic_target)
    ]


LAG_KERNEL_TARGETS = get_kernel_targets(TYPICAL_CASES[0])


def parametrize_cases(cases, targets):
    """Parametrise a test's `case` and `target`."""
    pairs = [
        pytest.param(case, *target.values, id=f"{case.name}-{target.id}", marks=target.marks)
        for case in cases
        for generic_target in targets
        for target in _expand_target(case, generic_target)
    ]
    return pytest.mark.parametrize(("case", "target"), pairs)
