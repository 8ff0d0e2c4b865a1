"""The gradients of a lag model's MSE in one CPU pass, without autograd."""

from torch import Tensor, nn

from lagkernels.data import Windows
from lagkernels.models.base import Model, RevINModel
from lagkernels.models.fused_pass import find_fused_pass
from lagkernels.nn.fusion import has_hooks


def compute_fused_gradients(model: nn.Module, windows: Windows, indices: Tensor) -> float | None:
    """Set the gradients of the MSE of the windows `indices`, if the model allows a fused pass.

    Returns:
        The MSE, or None if nothing was set and autograd must run.
    """
    if not (
        isinstance(model, RevINModel)
        and (type(model).forward, type(model).forecast) == (Model.forward, RevINModel.forecast)
        and windows.histories.shape[1:] == (model.channels, model.lookback)
        and "forecast" not in vars(model)
        and windows.horizon == model.horizon
        and not (windows.has_missing_values or windows.series.requires_grad or has_hooks(model))
        and (fused := find_fused_pass(model, windows.series))
        and fused.network.supports_training
    ):
        return None
    parameters = [t for t in fused.parameters if t is not None]
    has_tied_parameters = len(set(map(id, parameters))) < len(parameters)
    if has_tied_parameters or any(
        t._backward_hooks or t._post_accumulate_grad_hooks or not t.is_leaf for t in parameters
    ):
        return None
    return fused.compute_mse_gradients(windows.histories, windows.targets, indices)
