"""The `Solver` of SearchCast."""

from lagkernels.models import SearchCast
from lagkernels.training.solvers.base import FitData, Solver
from lagkernels.training.solvers.searchcast import MIN_ROW_COUNT, fit_cells, search_cells


class SearchCastSolver(Solver[SearchCast]):
    """Selects the cells by cross-validation, and solves their weights from moments."""

    needs_validation_split = False
    stores_selection_in_model = True
    reselection_row_limit = 2000  # below it, the calibration rows can change the selected cells

    def fit_model(self, data: FitData) -> SearchCast:
        model, progress = self.build_model(data), self.config.progress
        search_cells(model, data.series, data.train_row_count, progress)
        fit_cells(model, data.series[: data.train_row_count], progress)
        return model

    def refit_model(self, model: SearchCast, data: FitData) -> None:
        fit_cells(model, data.series)

    def get_min_row_count(self) -> int:
        return max(self.config.horizon + 1, MIN_ROW_COUNT)

    def get_min_history_length(self) -> int:
        return MIN_ROW_COUNT
