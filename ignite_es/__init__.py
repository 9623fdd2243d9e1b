"""Early stopping for PyTorch that you can trust."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ignite_es.errors import UsageError

if TYPE_CHECKING:
    from ignite_es.handlers.early_stopping import EarlyStopping
    from ignite_es.handlers.events import StoppingEvents
    from ignite_es.rules import Reason
    from ignite_es.stopping.averaging import WeightAveraging
    from ignite_es.stopping.plateau import Plateau
    from ignite_es.stopping.tensorboard import TensorBoardCurves
    from ignite_es.training.cross_validation import CrossValidationResult, cross_validate
    from ignite_es.training.evaluation.checkpoint_evaluation import predict
    from ignite_es.training.evaluation.evaluator import evaluate
    from ignite_es.training.fit import fit
    from ignite_es.training.result import Result
    from ignite_es.training.task import Task

__version__ = "0.3.0"

# Imported lazily, so that `--help`, the rules and replay do not import torch.
_MODULES = {
    "CrossValidationResult": "training.cross_validation",
    "EarlyStopping": "handlers.early_stopping",
    "Plateau": "stopping.plateau",
    "Reason": "rules",
    "Result": "training.result",
    "StoppingEvents": "handlers.events",
    "Task": "training.task",
    "TensorBoardCurves": "stopping.tensorboard",
    "WeightAveraging": "stopping.averaging",
    "cross_validate": "training.cross_validation",
    "evaluate": "training.evaluation.evaluator",
    "fit": "training.fit",
    "predict": "training.evaluation.checkpoint_evaluation",
}

__all__ = [
    "CrossValidationResult",
    "EarlyStopping",
    "Plateau",
    "Reason",
    "Result",
    "StoppingEvents",
    "Task",
    "TensorBoardCurves",
    "UsageError",
    "WeightAveraging",
    "cross_validate",
    "evaluate",
    "fit",
    "predict",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
