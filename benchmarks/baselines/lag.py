"""The implementations of the lag op that the benchmarks time.

Each takes the op's tensors and an output gradient, or None for forward only. It returns the call to
time, which gives the output and the gradients by name. The dense ones get a precomputed matrix, and
compute its gradient instead of those of k, alpha and beta.
"""

import functools

import torch
import torch.nn.functional as F

import lagkernels
from benchmarks.harness import create_autograd_call
from lagkernels import reference
from lagkernels.ops.lag.autotune import DENSE, FFT, TENSOR_CORE_FFT, TOEPLITZ
from lagkernels.ops.lag.baselines import compute_lag_maps_by_fft, create_onednn_linear


def build_dense_arguments(tensors):
    """Return x, weight and bias of the equivalent dense layer, with the maps flattened."""
    x, k, alpha, beta, bias = tensors.values()
    compute_dtype = torch.promote_types(k.dtype, torch.float32)
    matrix = reference.lag_matrix(k.to(compute_dtype), x.shape[-1], alpha, beta).to(k.dtype)
    weight = matrix.transpose(-3, -2).flatten(-2).flatten(-3, -2).contiguous()
    # Transposed maps need a copy to be flattened, which is part of the timed call.
    x = x.flatten(-2) if x.stride(-1) == 1 or 1 in x.shape[-2:] else x
    return {"x": x, "weight": weight, "bias": bias.flatten(-2)}


def _apply_per_variable(x, weight, bias):
    return torch.baddbmm(bias[:, None], x.transpose(0, 1), weight.mT).transpose(0, 1)


def create_linear_call(tensors, grad):
    dense = build_dense_arguments(tensors)
    layer = F.linear if dense["weight"].dim() == 2 else _apply_per_variable
    is_flattened = dense["x"].dim() == dense["weight"].dim()
    apply_layer = layer if is_flattened else lambda x, *rest: layer(x.flatten(-2), *rest)
    return create_autograd_call(apply_layer, dense, grad if grad is None else grad.flatten(-2))


def create_float32_linear_call(tensors, grad):
    """The peer for half precision on a processor without half-precision instructions."""
    x = tensors["x"]
    dense = build_dense_arguments({name: t if t is x else t.float() for name, t in tensors.items()})
    layer = F.linear if dense["weight"].dim() == 2 else _apply_per_variable

    def apply_layer(x, weight, bias):
        return layer(x.flatten(weight.dim() - 1).float(), weight, bias).to(x.dtype)

    return create_autograd_call(apply_layer, dense, grad if grad is None else grad.flatten(-2))


def create_onednn_call(tensors, grad):
    """oneDNN's best case: every operand is packed or converted in advance, without autograd."""
    x, weight, bias = build_dense_arguments(tensors).values()
    x = x.flatten(1)

    compute_output = create_onednn_linear(x, weight, bias)
    if grad is None:
        return lambda: {"output": compute_output()}
    compute_dx = create_onednn_linear(grad.flatten(1), weight.T, None)
    converted = grad.flatten(1).to_mkldnn(), x.to_mkldnn()

    def run_forward_backward():
        out = compute_output()
        dweight, dbias = torch.ops.aten.mkldnn_linear_backward_weights(*converted, weight, True)
        return {"output": out, "x": compute_dx(), "weight": dweight, "bias": dbias}

    return run_forward_backward


def create_compiled_call(tensors, grad):
    torch.compiler.reset()
    return create_autograd_call(torch.compile(reference.lag_maps, fullgraph=True), tensors, grad)


IMPLEMENTATIONS = {
    "lagkernels": functools.partial(create_autograd_call, lagkernels.lag_maps),
    "nn.Linear": create_linear_call,
    "oneDNN": create_onednn_call,
    "torch.fft": functools.partial(create_autograd_call, compute_lag_maps_by_fft),
    "compiled": create_compiled_call,
}
if torch.cuda.is_available():
    del IMPLEMENTATIONS["oneDNN"]
    IMPLEMENTATIONS["eager"] = functools.partial(create_autograd_call, reference.lag_maps)
    for route in TOEPLITZ, DENSE, FFT, TENSOR_CORE_FFT:
        route_function = functools.partial(lagkernels.lag_maps, backend=route)
        IMPLEMENTATIONS[f"lagkernels {route}"] = functools.partial(
            create_autograd_call, route_function
        )
