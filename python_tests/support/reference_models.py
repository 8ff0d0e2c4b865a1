"""DLinear, TimeMixer and TimeKAN in plain PyTorch, with the layout [series, time, width]."""

import torch
import torch.nn.functional as F


def decompose_series(z, window):
    """Return the season and the trend."""
    padding = window // 2
    padded = torch.cat([z[:, :1]] * padding + [z] + [z[:, -1:]] * padding, 1)
    trend = F.avg_pool1d(padded.mT, window, stride=1).mT
    return z - trend, trend


def apply_over_time(layer, z):
    return F.linear(z.mT, layer.weight, layer.bias).mT


def forecast_dlinear(model, x, window):
    season, trend = decompose_series(x, window)
    return apply_over_time(model.season, season) + apply_over_time(model.trend, trend)


def forecast_multiscale(model, x, block):
    scales, statistics = [], []
    for gain, bias in zip(model.gain, model.bias, strict=True):
        if scales:
            x = F.avg_pool1d(x.mT.flip(-1), 2).flip(-1).mT
        variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
        statistics.append((mean, (variance + 1e-5).sqrt()))
        z = ((x - mean) / statistics[-1][1] * gain + bias).mT.flatten(0, 1)[:, None]
        z = F.conv1d(F.pad(z, (1, 1), "circular"), model.embedding[:, None]).mT
        scales.append(F.dropout(z, model.dropout, model.training))
    for parameters in model.blocks:
        scales = block(parameters, scales)
    y = sum(model.projection(apply_over_time(p, scales[s])) for s, p in enumerate(model.predictors))
    y = (y.view(len(x), model.channels, -1).mT - model.bias[0]) / model.gain[0]
    return y * statistics[0][1] + statistics[0][0]


def apply_mixer_block(block, scales, window):
    def apply_mlp(layers, z):
        return apply_over_time(layers.second, F.gelu(apply_over_time(layers.first, z)))

    seasons, trends = map(list, zip(*(decompose_series(z, window) for z in scales), strict=True))
    for s in range(1, len(scales)):
        seasons[s] = seasons[s] + apply_mlp(block.down[s - 1], seasons[s - 1])
        trends[-s - 1] = trends[-s - 1] + apply_mlp(block.up[-s], trends[-s])
    mixed = [season + trend for season, trend in zip(seasons, trends, strict=True)]
    return [z + block.narrow(F.gelu(block.widen(m))) for z, m in zip(scales, mixed, strict=True)]


def apply_kan_block(block, scales, order):
    def upsample_scale(z, target):
        in_length, out_length = z.shape[1], target.shape[1]
        spectrum = F.pad(torch.fft.rfft(z.mT), (0, out_length // 2 - in_length // 2))
        return torch.fft.irfft(spectrum, out_length).mT * in_length / out_length

    bands = [z - upsample_scale(scales[s + 1], z) for s, z in enumerate(scales[:-1])] + scales[-1:]
    mixed = []
    for degree, (z, band) in enumerate(zip(bands[::-1], block.bands[::-1], strict=True), order):
        basis = (z.tanh().tanh().acos()[..., None] * torch.arange(degree + 1)).cos()
        y = torch.einsum("btid,doi->bto", basis, band.coefficients)
        y = y + F.conv1d(z.mT, band.taps[:, None], padding=1, groups=z.shape[-1]).mT
        mixed.append(y + upsample_scale(mixed[-1], y) if mixed else y)
    return mixed[::-1]
