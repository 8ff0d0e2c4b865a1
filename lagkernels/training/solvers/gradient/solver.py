"""The `Solver` that runs the training loop."""

from lagkernels.data import Windows
from lagkernels.models import Model
from lagkernels.training.solvers.base import FitData, Solver
from lagkernels.training.solvers.gradient.loop import train


class GradientSolver(Solver[Model]):
    """Trains with Adam, and selects the epoch with the lowest validation MSE."""

    _best_epoch: int

    def fit_model(self, data: FitData) -> Model:
        config, model = self.config, self.build_model(data)
        series, sizes = data.series.float(), (model.lookback, model.horizon)
        training = Windows(series[: data.train_row_count], *sizes)
        validation = Windows(series, *sizes, data.train_row_count - model.lookback)
        epochs = train(
            model, training, validation, config.recipe, seed=config.seed, progress=config.progress
        )
        errors = [epoch.validation_mse for epoch in epochs]
        self.epoch_count, self._best_epoch = len(errors), errors.index(min(errors)) + 1
        return model

    def refit_model(self, model: Model, data: FitData) -> None:
        # A new module, so that an error leaves `model` unchanged.
        config, new_model = self.config, self.build_model(data)
        training = Windows(data.series.float(), model.lookback, model.horizon)
        train(
            new_model,
            training,
            None,
            config.recipe,
            seed=config.seed,
            progress=config.progress,
            stop_epoch=self._best_epoch,
        )
        model.load_state_dict(new_model.state_dict())
