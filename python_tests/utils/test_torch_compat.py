"""Each private torch API behaves as the package assumes. Run these first after a torch upgrade."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import lagkernels
from lagkernels.utils import torch_compat

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def call_in_vmap(function):
    torch.vmap(function)(torch.ones(2))


def call_in_dual_level(function):
    with forward_ad.dual_level():
        function(torch.ones(2))


def call_in_dispatch_mode(function):
    with FlopCounterMode(display=False):
        function(torch.ones(2))


def call_in_jit_trace(function):
    torch.jit.trace(function, torch.ones(2), check_trace=False)


def call_in_autocast(function):
    with torch.autocast("cpu"):
        function(torch.ones(2))


TRANSFORMS = {call_in_vmap, call_in_dual_level}
TRACERS = {call_in_dispatch_mode, call_in_jit_trace}
# The contexts in which each predicate is true. It is false in all others.
PREDICATE_CONTEXTS = {
    "are_functorch_transforms_active": {call_in_vmap},
    "get_dispatch_mode_count": {call_in_dispatch_mode},
    "is_any_autocast_enabled": {call_in_autocast},
    "is_forward_ad_active": {call_in_dual_level},
    "is_jit_tracing": {call_in_jit_trace},
    "is_tracing": TRACERS,
    "is_tracing_or_transforming": TRACERS | TRANSFORMS,
    "is_transforming": TRANSFORMS,
}


@pytest.mark.parametrize("name", PREDICATE_CONTEXTS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_predicate_is_true_only_in_its_contexts(name):
    predicate, values = getattr(torch_compat, name), []
    assert not predicate()
    for call_in_context in *TRANSFORMS, *TRACERS, call_in_autocast:
        call_in_context(lambda x: values.append(predicate()) or x + 1)
        assert bool(values.pop()) == (call_in_context in PREDICATE_CONTEXTS[name]), call_in_context


def test_has_any_global_hook_detects_a_hook():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert torch_compat.has_any_global_hook()
    assert not torch_compat.has_any_global_hook()


def test_any_requires_grad_skips_none():
    assert torch_compat.any_requires_grad(None, torch.ones(1, requires_grad=True))
    assert not torch_compat.any_requires_grad(None, torch.ones(1))


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_get_fp32_precision_follows_the_public_setting(precision):
    matmul = torch.backends.cuda.matmul
    previous_precision, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        assert torch_compat.get_fp32_precision("cuda", "matmul") == precision
    finally:
        matmul.fp32_precision = previous_precision


def test_has_storage_is_false_for_a_batched_tensor():
    values = [torch_compat.has_storage(torch.ones(1))]
    call_in_vmap(lambda x: values.append(torch_compat.has_storage(x)) or x)
    assert values == [True, False]


def test_is_zero_tensor_detects_only_lazy_zeros():
    assert torch_compat.is_zero_tensor(torch._efficientzerotensor(2))
    assert not torch_compat.is_zero_tensor(torch.zeros(2))


class PlainSubclass(torch.Tensor):
    __torch_function__ = torch_compat.disabled_torch_function


def test_make_subclass_shares_storage():
    tensor = torch.ones(2)
    alias = torch_compat.make_subclass(PlainSubclass, tensor)
    assert (type(alias), alias.data_ptr()) == (PlainSubclass, tensor.data_ptr())


def test_disabled_torch_function_is_not_an_override():
    assert not torch.overrides.has_torch_function([torch.ones(2).as_subclass(PlainSubclass)])


def test_tree_leaves_flattens_containers():
    assert torch_compat.tree_leaves([1, (2, [3])]) == [1, 2, 3]


def test_tree_map_only_skips_other_types():
    assert torch_compat.tree_map_only(int, str, [1, (2.0, 3)]) == ["1", (2.0, "3")]


def test_assume_constant_result_sets_the_attribute_that_torch_sets():
    expected = vars(torch.compiler.assume_constant_result(lambda: None))
    assert vars(torch_compat.assume_constant_result(lambda: None)) == expected


def test_device_guard_accepts_a_device_index():
    with torch_compat.CudaDeviceGuard(-1):  # a negative index selects no device
        pass


def test_enqueue_cuda_sleep_takes_a_cycle_count():
    assert list(inspect.signature(torch_compat.enqueue_cuda_sleep).parameters) == ["cycles"]


def test_get_raw_cuda_stream_exists_in_a_cuda_build():
    assert callable(torch_compat.get_raw_cuda_stream) or not torch.backends.cuda.is_built()


@requires_gpu
def test_get_raw_cuda_stream_returns_the_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_compat.get_raw_cuda_stream(stream.device_index) == stream.cuda_stream


@pytest.mark.parametrize(
    ("method", "attribute"),
    [
        ("register_forward_pre_hook", "_forward_pre_hooks"),
        ("register_forward_hook", "_forward_hooks"),
        ("register_full_backward_pre_hook", "_backward_pre_hooks"),
        ("register_full_backward_hook", "_backward_hooks"),
    ],
)
def test_module_stores_hooks_in_the_expected_attribute(method, attribute):
    module = nn.Identity()
    assert not getattr(module, attribute)
    getattr(module, method)(lambda *_: None)
    assert getattr(module, attribute)


def test_list_ops_act_on_each_tensor():
    tensors = [torch.tensor([2.0, 3.0]), torch.tensor([1.0])]
    torch_compat.add_to_each(tensors, 1)
    assert list(torch_compat.compute_norms(tensors)) == [5, 2]


def test_run_fused_adam_takes_a_first_step_of_the_learning_rate():
    value, gradient, *moments, step = ([torch.tensor(x)] for x in (1.0, 3.0, 0.0, 0.0, 1.0))
    options = {"lr": 0.25, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0, "eps": 0}
    torch_compat.run_fused_adam(
        value, gradient, *moments, [], step, **options, amsgrad=False, maximize=False
    )
    assert value[0].item() == pytest.approx(0.75)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_linear_ops_compute_a_linear_layer():
    pack_weight, run_linear = torch_compat.get_onednn_linear_ops()
    x, weight = torch.randn(3, 4), torch.randn(5, 4)
    actual = run_linear(x, pack_weight(weight, 3), None, "none", [], "")
    torch.testing.assert_close(actual, x @ weight.T)


def test_remove_autograd_wrappers_makes_the_engine_call_backward_directly():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            callers.append(inspect.currentframe().f_back.f_code.co_name)
            return 2 * grad

    callers, x = [], torch.ones((), requires_grad=True)
    torch_compat.remove_autograd_wrappers(Double)(x).backward()
    assert (x.grad, callers) == (2, ["_engine_run_backward"])


class DefaultSubclass(torch.Tensor):
    pass


def test_private_methods_and_attributes_exist():
    assert torch.ops.aten.add_.Tensor._schema.arguments[0].is_write
    assert nn.Parameter(torch.ones(1).as_subclass(DefaultSubclass))._is_param
    assert not torch.ones(1)._backward_hooks
    assert not torch.ones(1)._post_accumulate_grad_hooks
    assert callable(nn.Module._load_from_state_dict)
    assert callable(nn.MultiheadAttention._reset_parameters)


def test_only_torch_compat_imports_private_torch_names():
    pattern = re.compile(r"\b(torch|Tensor|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch.* import _")
    root = Path(lagkernels.__file__).parent
    paths = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if pattern.search(path.read_text(encoding="utf-8"))
    }
    assert paths == {"utils/torch_compat.py"}
