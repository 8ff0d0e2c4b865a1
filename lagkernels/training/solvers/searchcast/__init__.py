"""SearchCast's hyperparameter search and final fit."""

from lagkernels.training.solvers.searchcast.final_fit import fit_cells
from lagkernels.training.solvers.searchcast.search import MIN_ROW_COUNT, search_cells

__all__ = ["MIN_ROW_COUNT", "fit_cells", "search_cells"]
