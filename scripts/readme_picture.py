"""Plot the README's figure from two real runs of the MLP on MNIST, with the same seed."""

from pathlib import Path

from matplotlib.figure import Figure

from ignite_es import EarlyStopping, fit
from ignite_es.reference import mnist
from ignite_es.utils.plotting import COLORS

POLICIES = {"Patience 10": EarlyStopping(patience=10), "EarlyStopping.auto()": EarlyStopping.auto()}

figure = Figure(figsize=(7.5, 3.3), layout="constrained")
axes = figure.subplots()
for (name, stopper), color in zip(POLICIES.items(), COLORS, strict=False):
    result = fit(mnist.task, stopper, seed=0, run_dir=False, verbose=False)
    epochs, losses = ([row[column] for row in result.history] for column in ("epoch", "val_loss"))
    axes.plot(epochs, losses, color=color, linewidth=2)
    axes.plot(result.best_epoch, result.best_score, "*", color=color, markersize=16, markeredgecolor="white")
    annotation = (
        f"{name}\nstops after {result.stopped_epoch} epochs\ntest accuracy {result.test['accuracy']:.1%}"
    )
    axes.annotate(
        annotation, (epochs[-1], losses[-1]), (10, 0), textcoords="offset points", color=color, va="center"
    )
axes.set_title(
    "One MLP on MNIST, stopped in two ways. The star is the model that is kept.", loc="left", size=11
)
axes.set(xlabel="epoch", ylabel="validation loss")
axes.margins(y=0.15)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).parents[1] / "docs/images/mnist.png", dpi=150)
