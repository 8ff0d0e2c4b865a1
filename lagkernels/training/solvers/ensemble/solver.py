"""The `Solver` of `auto`, `theta` and `seasonal-naive`."""

from lagkernels.models.ensemble.model import Ensemble
from lagkernels.training.solvers.base import FitData, Solver
from lagkernels.training.solvers.ensemble.fitting import fit_ensemble

_MIN_ROW_COUNT = 8


class EnsembleSolver(Solver[Ensemble]):
    """Fits the members in closed form, and weights them on rolling validation origins."""

    needs_validation_split = False
    measures_errors = True

    def fit_model(self, data: FitData) -> Ensemble:
        model = self.build_model(data)
        self.errors = fit_ensemble(model, data, self.config.seed)
        return model

    def refit_model(self, model: Ensemble, data: FitData) -> None:
        # The periods are the selection that a refit keeps.
        model.infers_periods = False
        self.errors = fit_ensemble(model, data, self.config.seed)

    def get_min_row_count(self) -> int:
        return max(self.config.horizon + 1, _MIN_ROW_COUNT)

    def get_min_history_length(self) -> int:
        return _MIN_ROW_COUNT
