"""The implementations of the ridge solve that the benchmarks time, and their inputs."""

import torch

from lagkernels import ridge_solve


def generate_systems(gram_count, penalty_count, feature_count, target_count, **options):
    """Return gram, rhs and alphas by name, with condition numbers of about 2 and no matmul."""
    noise = (torch.rand(gram_count, feature_count, feature_count, **options) - 0.5) / (
        3 * feature_count**0.5
    )
    return {
        "gram": noise + noise.mT + torch.eye(feature_count, **options),
        "rhs": torch.randn(gram_count, feature_count, target_count, **options),
        "alphas": torch.logspace(-3, 1, penalty_count, **options),
    }


def factorize_systems(gram, alphas):
    shifted = gram.unsqueeze(1).repeat(1, len(alphas), 1, 1)
    shifted.diagonal(dim1=-2, dim2=-1).add_(alphas[:, None])
    return torch.linalg.cholesky_ex(shifted).L


def solve_by_triangular_solves(gram, rhs, alphas):
    lower = factorize_systems(gram, alphas)
    forward_solution = torch.linalg.solve_triangular(lower, rhs.unsqueeze(1), upper=False)
    return torch.linalg.solve_triangular(lower.mT, forward_solution, upper=True)


def solve_by_cholesky_solve(gram, rhs, alphas):
    return torch.cholesky_solve(rhs.unsqueeze(1), factorize_systems(gram, alphas))


IMPLEMENTATIONS = {
    "lagkernels": ridge_solve,
    "solve_triangular": solve_by_triangular_solves,
    "cholesky_solve": solve_by_cholesky_solve,
}
