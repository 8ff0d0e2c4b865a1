"""The mixer and TStruct in plain PyTorch."""

import torch
import torch.nn.functional as F


def basis_mix(logits, bases, values, dropout_p):
    scores = torch.einsum("...k,kij->...ij", logits.softmax(-1), bases)
    return F.dropout(scores.softmax(-1), dropout_p) @ values


def forecast_tstruct(model, x):
    """Run the forward pass of a `TStruct` on its parameters, with none of its code."""
    is_training, head = model.training, model.head
    mean = x.mean(1, keepdim=True)
    centred = x - mean
    deviation = ((centred * centred).sum(1, keepdim=True) / (x.shape[1] - 1) + 1e-7).sqrt()
    patches = (centred / deviation).mT.unflatten(-1, (-1, model.patch))
    embeddings = F.dropout(model.embedding(patches), model.dropout, is_training)
    for layer in model.layers:
        mixer = layer.mixer
        logits = mixer.prior + mixer.router(embeddings.mean(-2))
        z = basis_mix(
            logits, mixer.bases, mixer.projection(embeddings), mixer.dropout * is_training
        )
        z = z + embeddings if len(model.layers) > 1 else z
        hidden = F.dropout(F.gelu(layer.widen(z)), layer.dropout, is_training)
        embeddings = z + F.dropout(layer.narrow(hidden), layer.dropout, is_training)
    z = embeddings.flatten(-2)
    head_weights = F.dropout(head.logits.softmax(-1), head.dropout, is_training)
    if x.shape[2] <= len(x):
        low_rank = torch.einsum(
            "bci,cri->bcr", z, torch.einsum("ck,kri->cri", head_weights, head.down)
        )
    else:  # a matrix per variable would cost more than the batch
        low_rank = torch.einsum(
            "bckr,ck->bcr", torch.einsum("bci,kri->bckr", z, head.down), head_weights
        )
    up = torch.einsum("ck,krh->crh", head_weights, head.up)
    y = head.base(z) + torch.einsum("bcr,crh->bch", low_rank, up)
    return y.mT * deviation + mean


def compute_loss(forecast, target):
    spectrum = torch.fft.rfft(forecast - target, dim=1)
    return 0.8 * F.huber_loss(forecast, target, delta=0.1) + 0.2 * spectrum.abs().mean()
