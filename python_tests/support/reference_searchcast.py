"""Reference implementation of SearchCast's regression, on materialised windows."""

import torch


def build_windows(x, origin_mask, lookback, horizon):
    """Return the histories, targets and channel indices of x [channels, rows] at `origin_mask`."""
    channel, row = origin_mask.nonzero().unbind(1)
    rows = x[
        channel[:, None], (row[:, None] + torch.arange(1 - lookback, horizon + 1)).clamp(min=0)
    ]
    return rows[:, :lookback], rows[:, lookback:], channel


def compute_statistics(values, method):
    """Return the global centre and scale of one series."""
    if method == "robust":
        lower, median, upper = values.quantile(values.new_tensor([0.25, 0.5, 0.75]))
        return torch.stack((median, upper - lower))
    return torch.stack((values.mean(), values.std(correction=0)))


def normalize_history(history, scaling, setting):
    """Return the features, and the centre and scale that invert the normalisation."""
    history = history[:, -setting.lookback :]
    if setting.scope == "global":
        center, scale = scaling[:, :1], scaling[:, 1:]
        return torch.cat(((history - center) / scale, torch.ones_like(center)), 1), center, scale
    tail = history[:, -setting.tail :]
    center = (tail.median(1).values if setting.method == "robust" else tail.mean(1))[:, None]
    tail_std = (tail.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    return torch.cat((history - center, tail_std), 1), center, 1


def compute_noise_gain(lags, kind):
    """Return the expected increase of XᵀX under unit-variance noise."""
    size = lags.shape[1]
    if kind != "frequency":
        return (kind == "time") * len(lags) * torch.eye(size, dtype=lags.dtype)
    bins = torch.eye(size // 2 + 1, dtype=lags.dtype)[:, None]
    projectors = torch.fft.irfft(torch.fft.rfft(torch.eye(size, dtype=lags.dtype)) * bins, size)
    return (projectors @ (lags.T @ lags) @ projectors).sum(0)


def fit_regression(history, target, scaling, setting, penalties):
    """Return a function from histories and scaling to forecasts [penalties, windows, steps]."""
    x, center, scale = normalize_history(history, scaling, setting)
    gram, rhs = x.T @ x, x.T @ ((target - center) / scale)
    gram[:-1, :-1] += setting.sigma**2 * compute_noise_gain(x[:, :-1], setting.noise)
    penalty_mask = torch.eye(len(gram), dtype=x.dtype)
    penalty_mask[-1, -1] = setting.scope == "local"
    factors = torch.linalg.cholesky(
        torch.stack([gram + penalty * len(x) * penalty_mask for penalty in penalties])
    )
    weights = torch.cholesky_solve(rhs, factors)

    def compute_forecast(history, scaling):
        x, center, scale = normalize_history(history, scaling, setting)
        return x @ weights * scale + center

    return compute_forecast
