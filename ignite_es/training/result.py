"""The return value of `fit`."""

from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ignite_es.errors import UsageError, escape_controls
from ignite_es.rules import Reason
from ignite_es.rules.monitor import filter_scalars
from ignite_es.training.prediction import Predictor
from ignite_es.training.run.formats import FORMAT_VERSION

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class RefitResult:
    """The model retrained on training and validation data, which was never validated."""

    epochs: float
    steps: int
    test: dict[str, Any] | None
    checkpoint: str  # Relative to the run directory.
    validated: bool = False


@dataclass(frozen=True, repr=False)
class Result:
    """Every field except `refit` describes the validated best weights, which are loaded into the model.

    Fields:
        reason: The stop reason. `why` is its message, and `stopped_epoch` the epoch of the stop.
        best_score: The value of `monitor` at `best_epoch` and `best_check`. `None` if there is no best check.
        best_weights: `"raw"` or `"averaged"`.
        val: The loss and all metrics on the validation data, also those that are not scalars.
        test: The loss and metrics on the test data, if there is any.
        test_error: The message of the error that the test data caused, if it did. `test` is then `None`.
        train_seconds: The time from the first step to the stop, summed over all resumes.
        run_dir: The run directory. `best_path` is the file in it that contains the best weights.
        history: One dict per validation check, as in history.csv.
        model: The task's model, in eval mode.
        cuda_graph: If that option is set, how many steps were replayed, or why they were not.
        refit: With `refit=True`, the retrained model's `epochs`, `steps`, `test` and `checkpoint`.
    """

    reason: Reason
    why: str
    stopped_epoch: int
    best_epoch: int | None
    best_check: int | None
    best_score: float | None
    monitor: str
    best_weights: str
    test: dict[str, Any] | None
    train_seconds: float
    run_dir: Path | None
    best_path: Path | None
    history: list[dict[str, float]]
    model: nn.Module
    refit: RefitResult | None = None
    test_error: str | None = None
    val: dict[str, Any] | None = None
    cuda_graph: str | None = None
    predictor: Predictor | None = field(default=None, compare=False)

    def predict(self, data: Any) -> Any:
        """Return the outputs of the best weights for labeled or unlabeled data, in order and on the CPU."""
        return self._require_predictor().predict(data)

    def predict_proba(self, data: Any, calibrate: bool = False) -> Tensor:
        """Return the class probabilities. A single logit gives two columns, as in scikit-learn.

        Args:
            calibrate: Divide the logits by the temperature that minimizes the validation loss.
        """
        return self._require_predictor().predict_proba(data, calibrate)

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Return the figure of curves.png, and save it to `path` if that is set."""
        from ignite_es.utils.plotting import RunCurves, plot_run  # matplotlib is slow to import.

        label = self.run_dir.name if self.run_dir else "Run"
        return plot_run(RunCurves(label, self.history, self.to_dict()), path)

    def __repr__(self) -> str:
        parts = [
            f"reason={self.reason}",
            f"stopped_epoch={self.stopped_epoch}",
            f"best_epoch={self.best_epoch}",
        ]
        for split, metrics in (("val", self.val), ("test", self.test)):
            values = [f"{name}: {value:.4g}" for name, value in filter_scalars(metrics or {}).items()]
            parts += [f"{split}={{{', '.join(values[:4] + ['...'] * (len(values) > 4))}}}"] * bool(values)
        parts += [f"run_dir={str(self.run_dir)!r}"] * bool(self.run_dir)
        return escape_controls(f"Result({', '.join(parts)})")

    def __getstate__(self) -> dict[str, Any]:
        """The predictor has the task's data and functions, which may not be picklable."""
        return vars(self) | {"predictor": None}

    def _require_predictor(self) -> Predictor:
        if self.best_check is None:
            raise UsageError("The run has no best weights to predict with, since no score was finite.")
        if self.predictor is None:
            raise UsageError("A copied or unpickled result has no task. Call ignite_es.predict(task, data).")
        return self.predictor

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of result.json."""
        json_fields = {
            name: value
            for name, value in vars(self).items()
            if name not in ("run_dir", "best_path", "history", "model", "predictor")
            and (value or name not in ("test_error", "cuda_graph"))
        }
        return {
            "format_version": FORMAT_VERSION,
            **json_fields,
            "best_checkpoint": self.best_path and self.best_path.name,
            "refit": self.refit and asdict(self.refit),
        }
