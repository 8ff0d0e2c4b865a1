"""Every op and back end works with the rest of PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from python_tests.support.cases import (
    BACKEND_TARGETS,
    KERNEL_TARGETS,
    TYPICAL_CASES,
    create_lag_case,
    create_ridge_case,
    parametrize_cases,
    use_deterministic_algorithms,
    use_thread_count,
)
from python_tests.support.oracle import (
    assert_close,
    assert_matches,
    assert_same_bits,
    copy_to_float64,
    run_forward_backward,
)


class OpModule(torch.nn.Module):
    """The op as a function of its batched arguments, with the others as parameters."""

    def __init__(self, function, tensors, batched):
        super().__init__()
        self.function = function
        self.unbatched_arguments = torch.nn.ParameterDict(
            {n: t for n, t in tensors.items() if n not in batched}
        )

    def forward(self, rows):
        return self.function(**rows, **dict(self.unbatched_arguments.items()))


def wrap_positional(function, tensors):
    return lambda *values: function(**dict(zip(tensors, values, strict=True)))


def require_gpu(target, device_count=1):
    if target.device != "cuda" or torch.cuda.device_count() < device_count:
        pytest.skip(f"needs {device_count} GPU(s)")


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_sets_output_dtype_and_keeps_float32_gradients(case, target, dtype):
    def run_with_autocast(**tensors):
        with torch.autocast(target.device, dtype):
            return target.bind_op(case)(**tensors)

    output_dtype = torch.float32 if case.upcasts_half else dtype
    actual = assert_matches(
        run_with_autocast,
        case.oracle,
        case.create_arguments(device=target.device),
        dtype=output_dtype,
    )
    assert actual.pop("output").dtype == output_dtype
    assert {gradient.dtype for gradient in actual.values()} == {torch.float32}


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
def test_compile_handles_dynamic_shapes_without_recompiling(case, target):
    torch.compiler.reset()
    # Inductor's own code is not under test for the reference, and would take most of the time.
    counter = CompileCounterWithBackend(
        "aot_eager" if target.backend == "reference" else "inductor"
    )
    function = target.bind_op(case)
    compiled = torch.compile(
        lambda **t: function(**t), fullgraph=True, dynamic=True, backend=counter
    )
    for rows in 5, 11, 7:
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            assert_matches(
                compiled, case.oracle, case.create_arguments(target.dtype, target.device, rows=rows)
            )
    op, _ = case.create_registered_call(case.create_arguments(), None)
    has_registered_op = any(node.target is op for node in counter.graphs[-1].graph.nodes)
    assert has_registered_op == (target.backend != "reference")


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
def test_compile_respects_autocast(case, target):
    torch.compiler.reset()
    function = target.bind_op(case)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run_with_autocast(**tensors):
        with torch.autocast(target.device, torch.bfloat16):
            return function(**tensors)

    tensors = case.create_arguments(device=target.device, rows=3)
    output_dtype = torch.float32 if case.upcasts_half else torch.bfloat16
    assert (
        assert_matches(run_with_autocast, case.oracle, tensors, dtype=output_dtype)["output"].dtype
        == output_dtype
    )


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
@pytest.mark.parametrize("strict", [False, True], ids=["lenient", "strict"])
def test_exported_program_supports_new_batch_size_and_gradients(case, target, strict):
    tensors = case.create_arguments(target.dtype, target.device, rows=5)
    module = OpModule(target.bind_op(case), tensors, case.batched_names)
    rows = {name: tensors[name].detach() for name in case.batched_names}
    dynamic = {name: {0: torch.export.Dim.DYNAMIC} for name in rows}
    with torch.no_grad():
        program = torch.export.export(module, (rows,), dynamic_shapes=(dynamic,), strict=strict)
    # A different row count, and gradients although it was traced without them.
    oracle = OpModule(case.oracle, copy_to_float64(tensors), case.batched_names)
    new_rows = {name: torch.cat([t, t / 2]).requires_grad_() for name, t in rows.items()}
    assert_matches(lambda **t: program.module()(t), lambda **t: oracle(t), new_rows)


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
@pytest.mark.parametrize(
    "trace", [torch.jit.trace, lambda f, args: make_fx(f)(*args)], ids=["jit", "make_fx"]
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_trace_records_the_op_instead_of_its_result(case, target, trace):
    traced_inputs, new_inputs = (
        case.create_arguments(target.dtype, target.device, rows=3) for _ in range(2)
    )
    function = wrap_positional(target.bind_op(case), traced_inputs)
    function(*traced_inputs.values())  # fills the dispatch cache
    traced = trace(function, tuple(traced_inputs.values()))
    assert_close(traced(*new_inputs.values()), case.oracle(**copy_to_float64(new_inputs)))


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS[1:])
def test_registered_op_passes_opcheck(case, target):
    tensors = case.create_arguments(target.dtype, target.device, rows=3)
    check_results = torch.library.opcheck(*case.create_registered_call(tensors, target.backend))
    assert set(check_results.values()) == {"SUCCESS"}


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
def test_double_backward_matches_the_reference(case, target):
    def wrap_gradient_penalty(function):
        def compute_penalty(**tensors):
            loss = function(**tensors).square().sum()
            gradients = torch.autograd.grad(loss, list(tensors.values()), create_graph=True)
            return sum(gradient.square().sum() for gradient in gradients)

        return compute_penalty

    tensors = case.create_arguments(target.dtype, target.device, rows=3)
    assert_matches(
        wrap_gradient_penalty(target.bind_op(case)), wrap_gradient_penalty(case.oracle), tensors
    )


def run_with_vmap(function, values):
    return torch.vmap(function)(*(torch.stack([t, t * 0.5]) for t in values))


def run_with_jacrev(function, values):
    return torch.func.jacrev(function, argnums=1)(*values)


def run_with_jvp(function, values):
    return torch.func.jvp(function, values, tuple(t.cos() for t in values))[1]


def run_with_dual_numbers(function, values):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            function(*(forward_ad.make_dual(t, t.cos()) for t in values))
        )[1]


def run_with_batched_gradients(function, values):
    return torch.autograd.functional.jacobian(function, values, vectorize=True)[0]


def run_with_vmap_over_backward(function, values):
    first_input = values[0].clone().requires_grad_()
    output = function(first_input, *values[1:])
    return torch.vmap(lambda g: torch.autograd.grad(output, first_input, g)[0])(
        torch.stack([output, output.cos()])
    )


def run_with_checkpoint(function, values):
    first_input = values[0].clone().requires_grad_()
    output = torch.utils.checkpoint.checkpoint(
        function, first_input, *values[1:], use_reentrant=False
    )
    return torch.autograd.grad(output.square().sum(), first_input)[0]


def run_with_inference_mode(function, values):
    with torch.inference_mode():
        return function(*(t.clone() for t in values))


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
@pytest.mark.parametrize(
    "transform",
    [
        run_with_vmap,
        run_with_jacrev,
        run_with_jvp,
        run_with_dual_numbers,
        run_with_batched_gradients,
        run_with_vmap_over_backward,
        run_with_checkpoint,
        run_with_inference_mode,
    ],
)
def test_transform_matches_the_reference(case, target, transform):
    tensors = case.create_arguments(target.dtype, target.device, rows=2, grad=False)
    actual = transform(wrap_positional(target.bind_op(case), tensors), tuple(tensors.values()))
    expected = transform(
        wrap_positional(case.oracle, tensors), tuple(copy_to_float64(tensors).values())
    )
    assert_close(actual, expected)


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
def test_op_infers_shapes_of_meta_and_fake_tensors(case, target):
    expected = case.oracle(**case.create_arguments())
    meta_output = target.bind_op(case)(**case.create_arguments(device="meta"))
    tensors = case.create_arguments(target.dtype, target.device)
    with FakeTensorMode() as mode:
        fake_output = target.bind_op(case)(
            **{name: mode.from_tensor(t) for name, t in tensors.items()}
        )
    assert (meta_output.device.type, fake_output.device.type) == ("meta", target.device)
    assert meta_output.shape == fake_output.shape == expected.shape


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
def test_op_ignores_default_device_and_dtype(case, target):
    tensors = case.create_arguments(target.dtype, target.device, rows=6)
    expected, grad = run_forward_backward(case.oracle, copy_to_float64(tensors))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual, _ = run_forward_backward(target.bind_op(case), tensors, grad)
    finally:
        torch.set_default_dtype(torch.float32)
    for name, value in actual.items():
        assert value.dtype == target.dtype
        assert_close(value, expected[name], label=name)


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS[1:])
def test_backward_rejects_argument_modified_in_place(case, target):
    tensors = case.create_arguments(target.dtype, target.device, rows=2)
    output = target.bind_op(case)(**tensors)
    with torch.no_grad():
        next(iter(tensors.values())).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@parametrize_cases(TYPICAL_CASES, KERNEL_TARGETS)
@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_op_is_deterministic_at_each_thread_count(case, target, thread_count):
    if not str(target.backend).startswith(("cpu", "reference")) and thread_count != 2:
        pytest.skip("does not use CPU threads")
    tensors = case.create_arguments(
        target.dtype, target.device, rows=70 if target.is_simulated else 1100
    )
    _, grad = run_forward_backward(case.oracle, tensors)
    with use_thread_count(thread_count), use_deterministic_algorithms():
        first_results = assert_matches(target.bind_op(case), case.oracle, tensors, grad)
        second_results, _ = run_forward_backward(target.bind_op(case), tensors, grad)
    assert_same_bits(second_results, first_results)


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
def test_op_is_thread_safe(case, target):
    if target.is_interpreted:
        pytest.skip("the interpreter is not thread-safe")
    rows = 20 if target.is_simulated else 200
    calls = [case.create_arguments(target.dtype, target.device, rows=rows) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda t: assert_matches(target.bind_op(case), case.oracle, t), calls))


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS[-1:])
def test_cuda_graph_replays_on_a_side_stream(case, target):
    require_gpu(target)
    tensors = case.create_arguments(target.dtype, "cuda")
    grad = torch.randn_like(case.oracle(**tensors).detach())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_forward_backward(target.bind_op(case), tensors, grad)
    # Capture fails, or records nothing, for a launch on any stream but the current one.
    with torch.cuda.graph(graph, stream=stream):
        captured, _ = run_forward_backward(
            target.bind_op(case, **case.nonblocking_options), tensors, grad
        )
    for t, new_inputs in zip(tensors.values(), case.create_arguments().values(), strict=True):
        t.data.copy_(new_inputs)
    graph.replay()
    expected, _ = run_forward_backward(case.oracle, copy_to_float64(tensors), grad)
    for name, value in captured.items():
        assert_close(value, expected[name], label=name)


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS[-1:])
def test_op_runs_on_the_device_of_its_tensors(case, target):
    require_gpu(target, 2)
    actual = assert_matches(
        target.bind_op(case), case.oracle, case.create_arguments(target.dtype, "cuda:1")
    )
    assert {t.device.index for t in actual.values()} == {1}


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
def test_backward_materializes_lazy_zero_gradient(case, target):
    tensors = case.create_arguments(target.dtype, target.device, rows=2)
    target.bind_op(case)(**tensors).sgn().sum().backward()
    assert not any(t.grad.any() for t in tensors.values())


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS[1:])
def test_backward_rejects_saved_tensors_of_another_dtype(case, target):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.half() if t.is_floating_point() else t, lambda t: t
    ):
        output = target.bind_op(case)(**case.create_arguments(target.dtype, target.device, rows=2))
    with pytest.raises(RuntimeError, match="have changed shape, dtype or device"):
        output.sum().backward()


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS[1:])
def test_op_rejects_freed_storage(case, target):
    for name in case.create_arguments():
        tensors = case.create_arguments(target.dtype, target.device, rows=2)
        target.bind_op(case)(**tensors)  # fills the dispatch cache
        tensors[name].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="storage has been freed"):
            target.bind_op(case)(**tensors)


@parametrize_cases(
    [*TYPICAL_CASES, create_lag_case(1, 1, rows=1), create_ridge_case(1, 1, 1, rows=1)],
    BACKEND_TARGETS[1:],
)
def test_op_resolves_lazy_negation(case, target):
    tensors = case.create_arguments(target.dtype, target.device, grad=False)
    expected = target.bind_op(case)(**tensors)
    for name, tensor in tensors.items():
        # Equivalent to `z.conj().imag`, which has no bfloat16 form.
        negated = torch.stack([tensor, -tensor], -1)[..., 1]._neg_view()
        assert_close(target.bind_op(case)(**tensors | {name: negated}), expected)


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS[1:])
def test_traced_graph_rejects_forward_mode(case, target):
    tensors = case.create_arguments(target.dtype, target.device, rows=2, grad=False)
    traced = make_fx(wrap_positional(target.bind_op(case), tensors))(*tensors.values())
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        run_with_jvp(traced, tuple(tensors.values()))
