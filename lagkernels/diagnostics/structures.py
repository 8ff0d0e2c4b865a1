"""The TStruct paper's analyses: the mixer's learned bases, and the data's patch spectra."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lagkernels.nn import StructureMixer

_MAX_SAMPLED_SERIES = 32
_MAX_SAMPLED_TRACES = 16_384
_TRACES_PER_BATCH = 2048


class Structures(NamedTuple):
    """The result of `learned_structures`."""

    bases: Tensor
    """[layers, bases, patches, patches], before the softmax."""
    priors: Tensor
    """[layers, channels, bases]: each series' weights of the bases, without the router's term."""


def learned_structures(model: nn.Module) -> Structures | None:
    """Collect the parameters of every `StructureMixer` in `model`.

    Args:
        model: Any module.

    Returns:
        The bases and the softmax of the priors, or None if `model` has no `StructureMixer`.
    """
    mixers = [module for module in model.modules() if isinstance(module, StructureMixer)]
    if not mixers:
        return None
    bases = torch.stack([mixer.bases for mixer in mixers])
    priors = torch.stack([mixer.prior for mixer in mixers])
    return Structures(bases.detach(), priors.detach().softmax(-1))


class Spectrum(NamedTuple):
    """The singular spectrum of a set of patch similarity matrices."""

    energy: Tensor
    """Each singular component's fraction of the energy, in descending order."""
    rank: int
    """The number of components that hold 95% of the energy."""
    kappa: float
    """κ95: the number of components divided by `rank`."""


def patch_spectra(
    series: Tensor, lookback: int = 720, patch: int = 24, windows: int = 2000, seed: int = 0
) -> dict[tuple[str, str], Spectrum]:
    """Compute the spectra of the cosine similarities between patches (equations 12 to 21).

    A missing value counts as its window's mean. Windows that are constant or over 25% missing are
    skipped. At most 32 series are sampled across windows, and about 16,000 traces across series.

    Args:
        series: [rows, channels], with NaN for missing values.
        lookback: The window length.
        patch: The patch length.
        windows: The maximum number of windows to sample.
        seed: Seeds the sampling and the controls.

    Returns:
        A spectrum per (axis, source). The axis of comparison is "windows" or "series", and is
        absent if it has under 2 usable members. The source is "real", "shuffled" or "gaussian".

    Raises:
        ValueError: `patch` does not divide `lookback`, or `lookback` exceeds the row count.
    """
    if not 0 < patch <= lookback <= len(series) or lookback % patch:
        raise ValueError(
            f"lookback is {lookback} and patch is {patch}; expected a lookback that the patch "
            f"divides and that fits in the {len(series)} rows"
        )
    generator, channel_count = torch.Generator().manual_seed(seed), series.shape[1]
    views = series.cpu().float().T.contiguous().unfold(1, lookback, 1)
    starts = torch.randperm(views.shape[1], generator=generator)[:windows]
    sampled_channels = torch.randperm(channel_count, generator=generator)[:_MAX_SAMPLED_SERIES]
    sampled_starts = starts[: math.ceil(_MAX_SAMPLED_TRACES / channel_count)]
    start_batches = sampled_starts.split(math.ceil(_TRACES_PER_BATCH / channel_count))
    batches_by_axis = {
        "windows": (views[channel, starts][None] for channel in sampled_channels),
        "series": (views[:, batch].transpose(0, 1) for batch in start_batches),
    }
    return {
        (axis, source): spectrum
        for axis, batches in batches_by_axis.items()
        for source, spectrum in _compute_spectra(batches, patch, generator).items()
    }


def _compute_spectra(
    batches: Iterable[Tensor], patch: int, generator: torch.Generator
) -> dict[str, Spectrum]:
    """Compare the members of each group, over batches [groups, members, lookback]."""
    energies: dict[str, list[Tensor]] = {"real": [], "shuffled": [], "gaussian": []}
    component_count = 0
    for x in batches:
        missing_mask = x.isnan()
        nonconstant_mask = x.nan_to_num(-math.inf).amax(-1) > x.nan_to_num(math.inf).amin(-1)
        usable_mask = nonconstant_mask & (4 * missing_mask.sum(-1) <= x.shape[-1])
        real = _center_windows(x).unflatten(-1, (-1, patch))
        noise = torch.randn(x.shape, generator=generator).masked_fill_(missing_mask, math.nan)
        order = torch.rand(real.shape[:-1], generator=generator).argsort()
        shuffled = real.take_along_dim(order[..., None], -2)
        sources = real, shuffled, _center_windows(noise).view(real.shape)
        for energy, patches in zip(energies.values(), sources, strict=True):
            energy.append(_compute_energy(patches * usable_mask[..., None, None]))
        member_count = int(usable_mask.sum(-1).max())
        component_count = max(component_count, min(member_count, real.shape[-2] ** 2))
    if component_count < 2:
        return {}
    spectra = {}
    for source, batch_energies in energies.items():
        total = torch.stack(batch_energies).sum(0)[:component_count]
        rank = int((total.cumsum(0) < 0.95 * total.sum()).sum()) + 1
        spectra[source] = Spectrum(total / total.sum(), rank, component_count / rank)
    return spectra


def _center_windows(x: Tensor) -> Tensor:
    """Omits the paper's division by the standard deviation: cosines are scale-invariant."""
    return (x - x.nanmean(-1, keepdim=True)).nan_to_num_()


def _compute_energy(patches: Tensor) -> Tensor:
    """[groups, members, patches, patch] -> squared singular values, summed over the groups."""
    unit_patches = nn.functional.normalize(patches, dim=-1)
    # The matrices are symmetric, so a triangle with off-diagonal weight √2 has their spectrum.
    i, j = torch.triu_indices(unit_patches.shape[-2], unit_patches.shape[-2])
    rows = (unit_patches @ unit_patches.mT)[..., i, j] * torch.where(i == j, 1, math.sqrt(2))
    rows = nn.functional.normalize(rows, dim=-1)
    gram = rows @ rows.mT if rows.shape[-2] < rows.shape[-1] else rows.mT @ rows
    energy: Tensor = torch.linalg.eigvalsh(gram.double()).clamp_(min=0).sum(0).flip(0)
    return energy
