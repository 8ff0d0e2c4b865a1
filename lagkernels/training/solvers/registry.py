"""The table of solvers."""

from typing import Any

from lagkernels.training.config import FitConfig
from lagkernels.training.solvers.base import Solver
from lagkernels.training.solvers.ensemble.solver import EnsembleSolver
from lagkernels.training.solvers.gradient.solver import GradientSolver
from lagkernels.training.solvers.laglayer import LagLayerSolver
from lagkernels.training.solvers.searchcast.solver import SearchCastSolver

SOLVERS: dict[str, type[Solver[Any]]] = {
    "adam": GradientSolver,
    "ensemble": EnsembleSolver,
    "laglayer": LagLayerSolver,
    "searchcast": SearchCastSolver,
}


def create_solver(config: FitConfig) -> Solver[Any]:
    """Return a new instance of the solver that `config` selects."""
    return SOLVERS[config.solver_name](config)
