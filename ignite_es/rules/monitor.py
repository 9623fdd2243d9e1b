"""Reading of metrics, and inference from their names: the mode, the total loss and the data split."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from numbers import Real
from typing import Any, Literal

from ignite_es.errors import UsageError, escape_controls, format_value, validate_choice

type Mode = Literal["min", "max"]

_LOSS_WORDS = {"loss", "nll", "crossentropy"}
_LOWER_IS_BETTER = (
    "error err mse rmse nrmse rmsle msle mae mape smape wmape mase crps brier ece perplexity ppl bpc bpd "
    "wer cer eer fid lpips hd hausdorff assd epe mpjpe logloss mlogloss"
)
_HIGHER_IS_BETTER = (
    "accuracy acc top f fbeta precision recall auc auroc auprc ap map iou miou dice r bleu rouge mcc kappa "
    "psnr ssim ndcg mrr aucpr aupr prauc rocauc hit hits jaccard sensitivity specificity pearson spearman "
    "kendall matthews meteor cider chrf sacrebleu"
)
_MODES: dict[str, Mode] = {
    **dict.fromkeys([*_LOSS_WORDS, *_LOWER_IS_BETTER.split()], "min"),
    **dict.fromkeys(_HIGHER_IS_BETTER.split(), "max"),
}
VALIDATION_WORDS = {"val", "valid", "validation", "vali", "vld", "va", "eval", "evaluation", "dev"}
_VALIDATION_AFFIX = re.compile(
    r"(?i)^(?:{0})[\W_]+(?=.)|(?<=.)[\W_](?:{0})$".format("|".join(VALIDATION_WORDS))
)
_TRAINING_WORDS = {"train", "training"}
_QUALIFIERS = VALIDATION_WORDS | {"test", "epoch", "step", "score", "rate", "b", "k"}
_QUALIFIERS |= {"macro", "micro", "weighted", "mean", "avg", "dataloader", "idx"}
_NEGATIONS = {"neg", "negative", "minus", "inv", "inverse"}
#: Matches `1-accuracy`, `-loss` and `1/loss`, but not `top_1-accuracy` or `fold_1/loss`.
_ARITHMETIC = re.compile(r"^\W*(-|1\s*/)|(^|[/_( ])(?<!top.)(1|1\.0|100)\s*-")
#: Before a maximized metric, these words may reverse its direction.
_REVERSING_WORDS = {"cost", "penalty", "criterion", "gap", "drop", "diff", "delta", "std", "var", "distance"}
#: These words only complete the name of the metric before them, as in `spearman_cosine`.
_METRIC_SUFFIX = re.compile(
    r"(?:(pearson|spearman|kendall|matthews)r?|(hausdorff))"
    r"(?: (?(1)(?:corr[a-z]*|coef[a-z]*|r|rho|tau|cosine|dot|euclidean|manhattan)|distance))*\b"
)
#: The word after one of these is not the measured quantity.
_PREPOSITIONS = {"at", "vs", "over", "on", "by", "for", "given"}


def _split_words(name: str) -> list[str]:
    spaced_name = re.sub("(?<=[a-z]{2})(?=[A-Z][a-z]{2})", " ", str(name)).lower()
    return re.findall(
        "[a-z]+",
        re.sub(r"\blosses", "loss", re.sub("cross.entropy", "crossentropy", spaced_name.replace("_", " "))),
    )


def infer_mode(name: str) -> Mode | None:
    """Return the mode of a well-known metric, or `None`.

    The last word determines it, so `dice_loss` is minimized and `accuracy_drop` is unknown. If an earlier
    word conflicts with it, the name must have a common form, such as `loss_dice` or `error_top1`.
    """
    phrase = " ".join(word for word in _split_words(name) if word not in _QUALIFIERS)
    text, words = name.lower(), _METRIC_SUFFIX.sub(r"\1\2", phrase).split()
    if not words or _NEGATIONS.intersection(words) or _ARITHMETIC.search(text):
        return None
    *leading_words, last_word = words
    if len(last_word) == 1 and not re.search(r"(?<![a-z])(f\d|r2)", text):
        return None
    modes = [_MODES.get(word) for word in leading_words]
    if _MODES.get(last_word) != "max":
        return None if "max" in modes and _PREPOSITIONS.intersection(leading_words) else _MODES.get(last_word)
    is_one_term = " - " not in text  # Otherwise the first part can be a run's name, as in `dice_loss - acc`.
    if is_one_term and (leading_words[-1:] == ["loss"] or (last_word == "top" and modes[-1:] == ["min"])):
        return "min"
    has_loss_word = any(word.endswith(("loss", "losses")) and word != "gloss" for word in leading_words)
    return None if has_loss_word or "min" in modes or _REVERSING_WORDS.intersection(leading_words) else "max"


@lru_cache(maxsize=64)
def find_total_losses(names: tuple[str, ...]) -> list[str]:
    """Return the names of the total loss, such as `Loss` or `val_nll`, excluding loss components."""
    significant_words = {name: set(_split_words(name)) - _QUALIFIERS for name in names}
    return [name for name, words in significant_words.items() if words and words <= _LOSS_WORDS]


def find_validation_losses(names: Collection[str]) -> list[str]:
    """Return the names that are explicitly a validation loss, such as `val_loss` and `eval/loss`."""
    losses = {name: set(_split_words(name)) for name in find_total_losses(tuple(names))}
    return [name for name, words in losses.items() if "loss" in words and words & VALIDATION_WORDS]


def select_default_monitor(names: Collection[str]) -> str:
    """Return the name of the validation loss, or of the only non-training metric."""
    # Next to `val_accuracy`, an unprefixed `loss` is the training loss, as in Keras.
    has_splits = any({"test", *VALIDATION_WORDS}.intersection(_split_words(name)) for name in names)
    candidates = (
        find_validation_losses(names)
        or [name for name in names if _split_words(name) == ["loss"] and not has_splits]
        or [name for name in names if not _TRAINING_WORDS.intersection(_split_words(name))]
    )
    if len(candidates) != 1:
        raise UsageError(
            f"There is no clear validation loss, so set monitor= to a metric. {format_metric_names(names)}"
        )
    return candidates[0]


def select_evaluator_monitor(names: Collection[str]) -> str | None:
    """Return `"loss"` if it is the validation loss, assuming that `names` has no training metrics."""
    return "loss" if "loss" in names and not find_validation_losses(names) else None


def format_metric_names(names: Collection[str]) -> str:
    if not names:
        return "Validation returned no metrics: attach one to the evaluator."
    return f"The metrics are: {', '.join(map(str, names))}."


type Metrics = Mapping[str, Any]
type Monitor = str | Callable[[Metrics], Any]

TRAIN_LOSS = "train_loss"
#: Extra keys in a check's metrics: the learning rate, and whether a scheduler is known to set it.
LEARNING_RATE, IS_SCHEDULED, IS_CUT_PENDING = "lr", "is_scheduled", "is_cut_pending"


def resolve_mode(monitor: Monitor, mode: Mode | None) -> Mode:
    """Return `mode` if it is set, otherwise the mode inferred from the name of `monitor`."""
    validate_choice("mode", mode, ("min", "max", None))
    if not (isinstance(monitor, str) or callable(monitor)):
        raise UsageError(
            f"monitor must be a metric's name or a function of the metrics, got {format_value(monitor)}."
        )
    resolved = mode or (infer_mode(monitor) if isinstance(monitor, str) else None)
    if resolved is None:
        raise UsageError(
            f"Cannot infer whether {get_monitor_name(monitor)!r} is minimized or maximized. "
            "Pass mode='min' or mode='max'."
        )
    return resolved


def get_monitor_name(monitor: Monitor) -> str:
    return monitor if isinstance(monitor, str) else getattr(monitor, "__name__", type(monitor).__name__)


def describe_monitor(monitor: Monitor) -> str:
    """Return the name for a message: "validation loss" for `loss`, `val/loss` and `loss_valid`."""
    name = escape_controls(get_monitor_name(monitor))
    return f"validation {_VALIDATION_AFFIX.sub('', name, count=1)}"


def read_score(metrics: Metrics, monitor: Monitor) -> float:
    if callable(monitor):
        return to_float(monitor(metrics), get_monitor_name(monitor))
    if monitor not in metrics:
        raise UsageError(f"There is no metric {monitor!r} to monitor. {format_metric_names(metrics)}")
    return to_float(metrics[monitor], monitor)


def to_float(value: Any, name: str = "score") -> float:
    """Convert to a float, which retains no autograd graph and is unaffected by later in-place changes."""
    if type(value) is float:
        return value
    try:
        return float((value.item() if hasattr(value, "item") else value) + 0)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"{name!r} must be a number or a one-element tensor, got {format_value(value)}."
        ) from None


def to_cost(score: float, mode: Mode) -> float:
    """Return the score, signed so that lower is better."""
    return score if mode == "min" else -score


def is_scalar(value: Any) -> bool:
    return isinstance(value, (float, Real)) or (hasattr(value, "item") and all(n == 1 for n in value.shape))


def filter_scalars(metrics: Metrics) -> dict[str, float]:
    """Return the scalar metrics as floats."""
    return {name: to_float(value) for name, value in metrics.items() if is_scalar(value)}


def format_metrics(metrics: Metrics, precision: int = 4) -> str:
    """Return the names and values of the scalar metrics, with `precision` significant digits."""
    scalars = filter_scalars(metrics).items()
    return escape_controls(", ".join(f"{name} {value:.{precision}g}" for name, value in scalars))


def get_validation_metrics(row: Mapping[str, float]) -> dict[str, float]:
    """Return the validation metrics in a row of the history, without their prefix."""
    return {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}


def add_val_aliases(metrics: Metrics) -> dict[str, Any]:
    """Return the validation metrics, plus the `val_`-prefixed aliases that the history uses."""
    return {**metrics, **{f"val_{name}": value for name, value in metrics.items()}, **metrics}
