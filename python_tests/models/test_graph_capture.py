"""Every module and gradient-trained model exports to ONNX and traces with torch.fx."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lagkernels import models
from lagkernels.nn import CausalConv, LagLayer, LagMaps, PCAHead, RevIN, StructureMixer, swap_linear

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning",
    "ignore:You are using the legacy TorchScript-based ONNX export",
    "ignore:The feature will be removed",
    "ignore:`torch.jit.trace",
    "ignore:Constant folding - Only steps=1",
    "ignore:`isinstance.treespec, LeafSpec",
)


class RevINBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.revin = RevIN(unbiased=True)

    def forward(self, x):
        z, statistics = self.revin(x)
        return self.revin.restore(z.tanh(), statistics)


class WeightReader(nn.Module):
    """Reads the weight of a swapped layer, as `nn.MultiheadAttention` does."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 5)
        swap_linear(self, "linear", fit=False)

    def forward(self, x):
        return x @ self.linear.weight.T


def create_model_case(name, **options):
    small_options = {"depth": 1, "scales": 2, "patch": 4, "width": 4} if name != "lagnet" else {}
    option_types = models.get_option_types(name)
    options = {key: value for key, value in small_options.items() if key in option_types} | options
    return partial(models.build, name, 16, 5, 3, **options), (16, 3)


def create_swapped_timemixer():
    model = models.TimeMixer(16, 5, 3, scales=2, depth=1, width=4)
    return swap_linear(model, "*", fit=False)


# The factory of each module, and its input shape without the batch axis.
CASES = {
    "LagLayer": (partial(LagLayer, 8, 5), (8,)),
    "LagLayer-channels": (partial(LagLayer, 8, 5, channels=3), (3, 8)),
    "LagLayer-reference": (partial(LagLayer, 8, 5, backend="reference"), (8,)),
    "LagLayer-weight": (WeightReader, (8,)),
    "LagMaps": (partial(LagMaps, 8, 5, 2, 3, activation="relu", backend="cpu"), (2, 8)),
    "CausalConv": (partial(CausalConv, 3, 5), (3, 8)),
    "RevIN": (RevINBlock, (8, 3)),
    "StructureMixer": (partial(StructureMixer, 4, 8, 3, dropout=0.3), (3, 4, 8)),
    "PCAHead": (partial(PCAHead, 8, 5, 3, dropout=0.3), (3, 8)),
    **{name: create_model_case(name) for name, spec in models.MODELS.items() if spec.supports_adam},
    "lagnet-per-variable": create_model_case("lagnet", per_variable=True),
    "tstruct-deep": create_model_case("tstruct", depth=2),
    "tstruct-attention": create_model_case("tstruct", mixer="attention"),
    "tstruct-linear": create_model_case("tstruct", mixer="linear", head="linear"),
    "timemixer-swapped": (create_swapped_timemixer, (16, 3)),
    "timekan-quadratic": create_model_case("timekan", order=1),
}


# The Dynamo exporter takes seconds per model, so it skips variants that add no op to the others.
DYNAMO_CASES = [
    *("LagLayer", "LagLayer-channels", "LagLayer-weight", "LagMaps", "RevIN", "linear"),
    *("lagnet-per-variable", "dlaglayer", "lag-timemixer", "timekan-quadratic"),
    *("tstruct", "tstruct-attention", "tstruct-linear", "StructureMixer", "PCAHead"),
    "CausalConv",
]


def create_case(name):
    """Return a module in eval mode, with no scale of 1 or factor of 0, and its input shape."""
    create_module, shape = CASES[name]
    module = create_module().eval()
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module, shape


def export_onnx(module, x, path, exporter):
    """Export with a dynamic batch axis, and return a function that runs the file."""
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": ({0: "batch"},), "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module, (x,), path, input_names=["x"], **options)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, session_options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@pytest.mark.parametrize(
    ("name", "exporter"),
    [*((name, "dynamo") for name in DYNAMO_CASES), *((name, "torchscript") for name in CASES)],
)
def test_onnx_export_matches_eager_at_any_batch_size(name, exporter, tmp_path):
    module, shape = create_case(name)
    run_onnx = export_onnx(module, torch.randn(2, *shape), tmp_path / "model.onnx", exporter)
    for batch_size in 1, 2, 40:
        x = torch.randn(batch_size, *shape)
        assert_close(run_onnx(x), module(x), atol=1e-5, rtol=1e-5)


def test_onnx_export_without_gradients_does_not_chunk_the_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("lagkernels.models.tstruct.model._MAX_CHUNK_ELEMENTS", 1)
    model, x = CASES["tstruct-deep"][0]().eval(), torch.randn(7, 16, 3)
    with torch.no_grad():
        run_onnx = export_onnx(model, x[:2], tmp_path / "model.onnx", "torchscript")
        assert_close(run_onnx(x), model(x), atol=1e-5, rtol=1e-5)


def test_torch_export_keeps_the_fused_op_after_an_onnx_export(tmp_path):
    layer, x = LagLayer(8, 5).eval(), torch.randn(2, 8)
    export_onnx(layer, x, tmp_path / "model.onnx", "dynamo")
    assert "lagkernels.lag" in torch.export.export(layer, (x,)).graph_module.code


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_fx_graph_matches_eager_output_and_gradients(name, training):
    module, shape = create_case(name)
    traced = torch.fx.symbolic_trace(module.train(training))
    for batch_size in 1, 40:
        x, results = torch.randn(batch_size, *shape, requires_grad=True), []
        for function in traced, module:
            torch.manual_seed(1)
            y = function(x)
            inputs = [x, *module.parameters()]
            results.append((y, torch.autograd.grad(y.square().mean(), inputs, allow_unused=True)))
        assert_close(*results)


@pytest.mark.parametrize("name", CASES)
def test_fx_graph_traced_without_gradients_copies_and_pickles(name):
    module, shape = create_case(name)
    x = torch.randn(2, *shape)
    with torch.no_grad():
        traced = torch.fx.symbolic_trace(module)
        for restored in copy.deepcopy(traced), pickle.loads(pickle.dumps(traced)):
            assert_close(restored(x), module(x))


@pytest.mark.parametrize("name", CASES)
def test_jit_trace_matches_eager(name):
    module, shape = create_case(name)
    x = torch.randn(5, *shape)
    # The check traces again without gradients, where nn.MultiheadAttention takes another path.
    has_attention = any(isinstance(m, nn.MultiheadAttention) for m in module.modules())
    traced = torch.jit.trace(module, torch.randn(2, *shape), check_trace=not has_attention)
    assert_close(traced(x), module(x))


@pytest.mark.parametrize("name", ["dlaglayer", "lag-timemixer", "timekan", "tstruct-deep"])
def test_dynamo_traces_the_tracer_checks_without_a_graph_break(name):
    model, shape = create_case(name)
    x = torch.randn(2, *shape)
    torch.compiler.reset()
    with torch.no_grad():
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
