"""L-BFGS. `torch.optim.LBFGS` imports Dynamo, which takes longer than a whole fit."""

from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_HISTORY_SIZE = 10
_MAX_BACKTRACKING_STEPS = 30

# Each entry has a step, the change of the gradient over it, and their dot product.
History = deque[tuple[Tensor, Tensor, float]]


def iterate_lbfgs(compute_loss: Callable[[Tensor], Tensor], x: Tensor) -> Iterator[Tensor]:
    """Minimize a function with a backtracking line search.

    Args:
        compute_loss: A differentiable function from a vector [n] to a scalar.
        x: The initial vector [n].

    Yields:
        Vectors [n] of strictly decreasing loss, until the line search fails.
    """

    @torch.enable_grad()
    def compute_loss_and_gradient(x: Tensor) -> tuple[float, Tensor]:
        leaf = x.detach().requires_grad_()
        loss = compute_loss(leaf)
        return loss.item(), torch.autograd.grad(loss, leaf)[0]

    loss, gradient = compute_loss_and_gradient(x)
    history: History = deque(maxlen=_HISTORY_SIZE)
    while True:
        step = -_apply_inverse_hessian(gradient, history)
        for _ in range(_MAX_BACKTRACKING_STEPS):
            new_loss, new_gradient = compute_loss_and_gradient(x + step)
            if new_loss < loss + 1e-4 * min(float(gradient @ step), 0):
                break
            step /= 2
        else:
            return
        gradient_change = new_gradient - gradient
        if (curvature := float(step @ gradient_change)) > 0:
            history.append((step, gradient_change, curvature))
        x, loss, gradient = x + step, new_loss, new_gradient
        yield x


def _apply_inverse_hessian(gradient: Tensor, history: History) -> Tensor:
    """The two-loop recursion."""
    direction, alphas = gradient.clone(), []
    for step, gradient_change, curvature in reversed(history):
        alphas.append(float(step @ direction) / curvature)
        direction.sub_(gradient_change, alpha=alphas[-1])
    if history:
        direction *= history[-1][2] / float(history[-1][1].square().sum())
    for (step, gradient_change, curvature), alpha in zip(history, reversed(alphas), strict=True):
        direction.add_(step, alpha=alpha - float(gradient_change @ direction) / curvature)
    return direction
