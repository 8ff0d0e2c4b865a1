"""A model fuses a submodule's work only if nothing depends on the call to that submodule."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from lagkernels import models
from lagkernels.models.tstruct.folded_inference import compute_folded_forecast

TSTRUCT_OPTIONS = {"patch": 4, "width": 8, "dropout": 0, "mixer_dropout": 0, "head_dropout": 0}
MULTISCALE_OPTIONS = {"scales": 2, "depth": 1, "width": 4, "dropout": 0}
CASES = {
    "tstruct": ("tstruct", TSTRUCT_OPTIONS),
    "tstruct-deep": ("tstruct", TSTRUCT_OPTIONS | {"depth": 2}),
    "tstruct-linear-mixer": (
        "tstruct",
        TSTRUCT_OPTIONS | {"mixer": "linear", "mixer_dropout": 0.3},
    ),
    "timemixer": ("timemixer", MULTISCALE_OPTIONS),
    "lag-timekan": ("lag-timekan", MULTISCALE_OPTIONS),
    "dlinear": ("dlinear", {}),
    "lagnet": ("lagnet", {}),
}


@pytest.fixture(params=CASES)
def model(request):
    name, options = CASES[request.param]
    return models.build(name, 16, 4, 2, **options).double()


@pytest.fixture
def x():
    return torch.randn(3, 16, 2, dtype=torch.float64)


def find_linear_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "hook_type", ["forward_pre", "forward", "full_backward_pre", "full_backward"]
)
def test_submodule_hook_runs_and_preserves_results(model, x, training, hook_type):
    def compute_results():
        y = model.train(training)(x.requires_grad_())
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    expected = compute_results()
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) or not list(module.parameters()):
            continue
        # torch runs no backward hook for a module that returns a list.
        if not (name == "blocks.0" and "backward" in hook_type):
            hook = mock.Mock(return_value=None)
            with getattr(module, f"register_{hook_type}_hook")(hook):
                assert_close(compute_results(), expected)
            assert hook.call_count, name


def test_global_hook_runs_for_every_linear_module(model, x):
    called_modules = set()
    with nn.modules.module.register_module_forward_hook(
        lambda module, *_: called_modules.add(module)
    ):
        model.eval()(x)
    assert called_modules >= {model.get_submodule(name) for name in find_linear_names(model)}


@pytest.mark.parametrize("replacement", ["module", "forward"])
def test_model_calls_replaced_linear_module(model, x, replacement):
    for name in find_linear_names(model):
        doubled, replaced = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
        for parameter in doubled.get_submodule(name).parameters():
            parameter.data *= 2
        substitute = doubled.get_submodule(name)
        if replacement == "module":
            replaced.set_submodule(name, nn.Sequential(substitute))
        else:
            replaced.get_submodule(name).forward = substitute.forward
        assert_close(replaced(x), doubled(x))


@pytest.mark.parametrize(
    "reparametrize", [nn.utils.spectral_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)]
)
def test_pruned_and_normalized_weights_get_gradients_on_every_step(model, x, reparametrize):
    modules = [reparametrize(model.get_submodule(name)) for name in find_linear_names(model)]
    for _ in range(2):
        model.zero_grad()
        model(x).square().mean().backward()
        assert all(module.weight_orig.grad.any() for module in modules)


def test_tstruct_calls_hook_once_for_large_batch(monkeypatch):
    monkeypatch.setattr("lagkernels.models.tstruct.model._MAX_CHUNK_ELEMENTS", 64)
    model, batch_sizes = models.TStruct(16, 4, 2, depth=2, **TSTRUCT_OPTIONS).eval(), []
    model.layers[1].register_forward_hook(lambda _, x, y: batch_sizes.append(len(y)))
    with torch.no_grad():
        model(torch.randn(5, 16, 2))
    assert batch_sizes == [5]


def test_tstruct_folds_weights_without_hooks():
    model = models.TStruct(16, 4, 2, **TSTRUCT_OPTIONS).eval()
    patches = torch.randn(20, 2, 4, 4)
    assert (
        compute_folded_forecast(patches, model.embedding, model.layers[0], model.head) is not None
    )
