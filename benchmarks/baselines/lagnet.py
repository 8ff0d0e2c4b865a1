"""LagNet in plain PyTorch."""

import torch
import torch.nn.functional as F


def _apply_with_revin(net, x):
    mean = x.mean(1, keepdim=True)
    centred = x - mean
    deviation = ((centred * centred).mean(1, keepdim=True) + 1e-5).sqrt()
    return net((centred / deviation).mT).mT * deviation + mean


def forecast_single_layer(model, x):
    """Run the forward pass of the model `linear` or `laglayer`."""
    return _apply_with_revin(lambda z: F.linear(z, model.net.weight, model.net.bias), x)


def forecast_lagnet(model, x):
    """Run the forward pass of a `LagNet` on its parameters. Each layer builds its dense matrix."""
    return _apply_with_revin(lambda z: _apply_layers(list(model.net)[1:-1], z), x)


def _apply_layers(layers, z):
    for layer in layers:
        steps, lags = (
            torch.arange(p.shape[-1], device=z.device) for p in (layer.alpha, layer.beta)
        )
        toeplitz = layer.k[..., len(lags) - 1 + steps[:, None] - lags]
        matrix = layer.alpha[..., None] * toeplitz * layer.beta[..., None, :]
        z = F.linear(
            z, matrix.transpose(1, 2).reshape(layer.bias.numel(), -1), layer.bias.flatten()
        )
        z = z if layer is layers[-1] else F.gelu(z)
    return z


compute_loss = F.mse_loss
