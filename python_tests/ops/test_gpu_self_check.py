"""A GPU route is compared with the reference before first use, and every fallback is reported."""

import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lagkernels.ops.common import backends, cuda_driver, routing
from lagkernels.ops.common.dispatch import record_routes
from lagkernels.ops.lag import LAG_OP
from lagkernels.ops.lag.cuda.launcher import CudaKernel
from python_tests.support import cuda_on_host
from python_tests.support.cases import (
    HAS_GPU,
    TYPICAL_CASES,
    create_lag_case,
    create_mix_case,
    create_ridge_case,
)
from python_tests.support.oracle import assert_matches

pytestmark = pytest.mark.triton

DEVICE = "cuda" if HAS_GPU else "cpu"
TINY_LAG_CASE, RIDGE_CASE = create_lag_case(9, 8, rows=3), create_ridge_case(5, 3, 2, rows=3)


@pytest.fixture(autouse=True)
def _use_gpu_routes(monkeypatch, fresh_dispatcher):
    if not HAS_GPU:
        cuda_on_host.prefer_gpu_routes(monkeypatch)
    # With two routes and a tiny call, nothing is timed.
    monkeypatch.setattr(LAG_OP, "routes", ("triton", "cuda:direct"))


def run_twice(case, dtype=torch.float32):
    """Check the values, and return the routes that ran and the warnings' messages."""
    with (
        record_routes() as routes,
        warnings.catch_warnings(record=True, action="always") as warning_records,
    ):
        for _ in range(2):
            assert_matches(case.op, case.oracle, case.create_arguments(dtype, DEVICE))
    return routes, [
        str(record.message) for record in warning_records if record.category is RuntimeWarning
    ]


def scale_result(monkeypatch, method, index, factor):
    original = getattr(CudaKernel, method)

    def run_scaled(*arguments):
        outputs = original(*arguments)
        outputs[index].mul_(factor)
        return outputs

    monkeypatch.setattr(CudaKernel, method, run_scaled)


def test_self_check_runs_once_and_preserves_the_random_state(monkeypatch):
    calls, compare = [], routing._compare_with_reference
    monkeypatch.setattr(
        routing, "_compare_with_reference", lambda *args: calls.append(args[1]) or compare(*args)
    )
    tensors = TINY_LAG_CASE.create_arguments(device=DEVICE, grad=False)
    state = torch.get_rng_state()
    with torch.inference_mode():
        TINY_LAG_CASE.op(**tensors)
    assert torch.equal(torch.get_rng_state(), state)
    assert run_twice(create_lag_case(12, 20, rows=2)) == ({"cuda:direct"}, [])
    assert calls == ["cuda:direct"]


@pytest.mark.parametrize(
    ("method", "index", "factor", "message"),
    [
        ("forward", 0, 1.0001, "its output has a relative error of 1.0e-04"),
        ("backward", 1, torch.nan, "its gradient of k has a relative error of nan"),
    ],
)
def test_wrong_route_is_disabled_with_one_warning(monkeypatch, method, index, factor, message):
    scale_result(monkeypatch, method, index, factor)
    routes, (warning,) = run_twice(TINY_LAG_CASE)
    assert routes == {"triton"}
    assert "disabled route 'cuda:direct' of the lag op for torch.float32" in warning
    assert message in warning
    with pytest.raises(RuntimeError, match=f"back end 'cuda:direct' cannot run: {message}"):
        TINY_LAG_CASE.op(**TINY_LAG_CASE.create_arguments(device=DEVICE), backend="cuda:direct")


def test_self_check_covers_each_length_class(monkeypatch):
    problems, create_kernel = [], LAG_OP.create_kernel
    monkeypatch.setattr(
        LAG_OP,
        "create_kernel",
        lambda route, problem: problems.append(problem) or create_kernel(route, problem),
    )
    for lookback in 20, 30, 1500, 2000, 4000:
        case = create_lag_case(lookback, 2, rows=1)
        case.op(**case.create_arguments(device=DEVICE), backend="cuda:direct")
    assert [problem.length_class for problem in problems if problem.row_count > 1] == [0, 1, 2]


@pytest.mark.parametrize(("status", "error"), [(2, torch.OutOfMemoryError), (901, RuntimeError)])
def test_transient_driver_error_does_not_disable_the_route(monkeypatch, status, error):
    assert run_twice(TINY_LAG_CASE) == ({"cuda:direct"}, [])
    with monkeypatch.context() as patch:
        patch.setattr(CudaKernel, "forward", lambda *_: cuda_driver._check_status(status))
        with pytest.raises(error, match=f"CUDA error {status}"):
            TINY_LAG_CASE.op(**TINY_LAG_CASE.create_arguments(device=DEVICE))
    assert run_twice(TINY_LAG_CASE) == ({"cuda:direct"}, [])


@pytest.fixture
def _invalid_images(monkeypatch):
    monkeypatch.setattr(cuda_driver, "load_kernel", cuda_driver.load_kernel.__wrapped__)
    monkeypatch.setattr(cuda_driver, "compile_kernel", lambda *_: b"not a cubin")


@pytest.mark.usefixtures("_invalid_images")
def test_load_failure_falls_back_to_the_reference():
    routes, (warning,) = run_twice(RIDGE_CASE)
    assert routes == {"reference"}
    assert "CUDA error 200" in warning


@pytest.mark.usefixtures("_invalid_images")
def test_traced_graph_runs_the_reference_when_no_route_is_left():
    def run_step(*tensors):
        return torch.autograd.grad(RIDGE_CASE.op(*tensors, check=False).sum(), tensors)

    tensors = list(RIDGE_CASE.create_arguments(device=DEVICE).values())
    graph = make_fx(run_step, tracing_mode="fake")(*tensors)
    with pytest.warns(RuntimeWarning, match="disabled route 'cuda'"):
        actual = graph(*(t.detach() for t in tensors))
    torch.testing.assert_close(
        actual, torch.autograd.grad(RIDGE_CASE.oracle(*tensors).sum(), tensors)
    )


def test_self_check_is_deferred_during_capture(monkeypatch):
    scale_result(monkeypatch, "backward", 1, 2)
    with monkeypatch.context() as capture_patch, record_routes() as routes:
        capture_patch.setattr(routing, "is_capturing", lambda: True)
        TINY_LAG_CASE.op(**TINY_LAG_CASE.create_arguments(device=DEVICE))
    assert (routes, routing._failure_reasons) == ({"cuda:direct"}, {})
    assert run_twice(TINY_LAG_CASE)[0] == {"triton"}


@pytest.mark.parametrize(
    ("case", "dtype", "reason"),
    [
        (
            create_mix_case(2, 65, 3, rows=2),
            torch.float32,
            "N is 65, and its kernel takes at most 64",
        ),
        (create_mix_case(2, 5, 3, rows=2), torch.float64, "it has no float64 kernel"),
        (create_ridge_case(129, 2, 1, rows=1), torch.float64, "F is 129"),
    ],
)
def test_reference_runs_after_one_warning(case, dtype, reason):
    routes, (warning,) = run_twice(case, dtype)
    assert routes == {"reference"}
    assert "uses its slower PyTorch reference" in warning
    assert reason in warning


@pytest.mark.parametrize(
    "case",
    [create_lag_case(40, 33, maps=(2, 3)), create_lag_case(15000, 2, maps=(2, 3))],
    ids=["within the limits", "above the limits"],
)
def test_route_limits_accept_symbolic_sizes(monkeypatch, case):
    def skip_execution(graph, _):
        graphs.append(graph)
        return lambda *_: [torch.zeros(())]

    monkeypatch.setattr(LAG_OP, "routes", tuple(LAG_OP.route_modules))
    torch.compiler.reset()
    graphs, tensors = [], case.create_arguments(torch.bfloat16, DEVICE)
    torch.compile(lambda **t: case.op(**t), fullgraph=True, dynamic=True, backend=skip_execution)(
        **tensors
    )
    assert torch.ops.lagkernels.lag.default in [node.target for node in graphs[0].graph.nodes]


def test_named_backend_warns_once_when_the_reference_replaces_it():
    x, *parameters = TYPICAL_CASES[0].create_arguments(device=DEVICE, grad=False).values()
    with pytest.warns(RuntimeWarning, match="'triton' has no kernel for vmap") as warning_records:
        for _ in range(2):
            torch.vmap(lambda row: TYPICAL_CASES[0].op(row, *parameters, backend="triton"))(x)
    assert len(warning_records) == 1


def test_info_prints_the_result_of_each_route(monkeypatch, capsys):
    pytest.importorskip("typer")
    from lagkernels.cli.info import print_self_checks

    scale_result(monkeypatch, "forward", 0, 2)
    print_self_checks(torch.device("cuda:0" if HAS_GPU else "cpu"))
    lines = {tuple(line.split()[:3]): line for line in capsys.readouterr().out.splitlines()}
    assert "cannot run: its output has a relative error" in lines["lag", "cuda:direct", "bfloat16"]
    for key in (
        ("lag", "triton", "float32"),
        ("mix", "triton", "bfloat16"),
        ("ridge", "cuda", "float64"),
    ):
        assert lines[key].endswith("ready")


@pytest.mark.skipif(HAS_GPU, reason="it replaces the device")
def test_old_gpu_uses_the_reference_after_one_warning(monkeypatch):
    monkeypatch.setattr(
        backends, "_DEVICE_TYPES", dict.fromkeys(("triton", "cuda"), "cuda") | {"cpu": "cpu"}
    )
    monkeypatch.setattr(
        backends, "_get_unsupported_reason", cuda_on_host.get_real_unsupported_reason
    )
    monkeypatch.setattr(backends, "_is_triton_interpreted", lambda: False)
    monkeypatch.setattr(backends, "get_unavailable_reason", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    device = torch.device("cuda:0")
    with pytest.warns(RuntimeWarning, match="older than compute capability 8.0") as warning_records:
        for _ in range(2):
            assert not backends.find_routes("lag", LAG_OP.routes, None, device, torch.float32)
    assert len(warning_records) == 1
    assert "older than" in routing.check_default_sample(LAG_OP, "triton", device, torch.float32)
