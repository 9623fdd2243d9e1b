"""In Lightning, the host's best is the stopper's, and the callback is an ordinary object."""

import copy
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from ignite_es import EarlyStopping, UsageError
from ignite_es.integrations.lightning import StoppingCallback
from tests.behavior.regression import TRAIN_BATCHES, VAL_BATCHES, ExternalEMA, compute_loss, create_model
from tests.helpers import assert_same, load, raise_error, run_python

LOADERS = [DataLoader(batches, batch_size=None) for batches in (TRAIN_BATCHES, VAL_BATCHES)]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Regressor(pl.LightningModule):
    def __init__(self, lr: float = 0.02):
        super().__init__()
        self.net, self.lr = create_model(), lr

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", mse_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class EMARegressor(Regressor):
    def on_fit_start(self):
        self.ema = ExternalEMA(self.net)

    def on_train_batch_end(self, *_):
        self.ema.update()

    def on_validation_start(self):
        self.ema.swap_in()

    def on_validation_end(self):
        self.ema.swap_out()


def fit(module, *callbacks, max_epochs=15, ckpt_path=None, loaders=LOADERS, **options):
    trainer = pl.Trainer(max_epochs=max_epochs, callbacks=list(callbacks), **QUIET | options)
    trainer.fit(module, *loaders, ckpt_path=ckpt_path)
    return trainer


def compute_checkpoint_loss(path):
    (module := Regressor()).load_state_dict(load(path)["state_dict"])
    return compute_loss(module)


@pytest.mark.parametrize("monitor", [None, "val_loss"])
@pytest.mark.parametrize(
    ("module_class", "lr", "options"),
    [
        (Regressor, 0.02, {}),
        (Regressor, 1e-3, {}),
        (Regressor, 1e-3, {"check_val_every_n_epoch": 4}),
        (EMARegressor, 0.02, {}),
    ],
    ids=["early stop", "raw weights", "unvalidated epochs", "own EMA"],
)
def test_best_checkpoint_and_later_callbacks_have_the_best_weights(module_class, lr, options, monitor):
    exported, checkpoint = [], ModelCheckpoint("out", monitor=monitor, save_last=True)
    export = LambdaCallback(on_train_end=lambda _, module: exported.append(compute_loss(module)))
    callback, module = StoppingCallback(), module_class(lr)
    trainer = fit(module, export, callback, checkpoint, **options)
    scores = [*exported, compute_loss(module), compute_checkpoint_loss(checkpoint.best_model_path)]
    scores += [checkpoint.best_model_score.item(), trainer.callback_metrics["val_loss"].item()]
    assert scores == pytest.approx([callback.stopper.best_score] * 5)
    assert Path("out/last.ckpt").exists() and trainer.callbacks == [export, callback, checkpoint]


def test_best_checkpoint_after_an_error():
    failure = LambdaCallback(
        on_train_epoch_start=lambda trainer, _: trainer.current_epoch == 12 and raise_error()
    )
    stopper, checkpoint = EarlyStopping(None), ModelCheckpoint("out")
    with pytest.raises(RuntimeError, match="on purpose"):
        fit(Regressor(), StoppingCallback(stopper), failure, checkpoint)
    assert compute_checkpoint_loss(checkpoint.best_model_path) == pytest.approx(stopper.best_score)


def test_callbacks_on_either_side_get_the_validated_weights_and_the_logger_sees_every_validation():
    def record(trainer, module):
        pairs.append((compute_loss(module), trainer.callback_metrics["val_loss"].item()))
        assert module.logger is not None

    pairs, logger = [], CSVLogger("logs")
    before, after = (LambdaCallback(on_validation_end=record) for _ in range(2))
    fit(
        Regressor(1e-3),
        before,
        StoppingCallback(),
        after,
        max_epochs=4,
        logger=logger,
        num_sanity_val_steps=0,
    )
    actual, expected = zip(*pairs, strict=True)
    assert len(pairs) == 2 * 5 and actual == pytest.approx(expected)
    assert len(Path(logger.log_dir, "metrics.csv").read_text().splitlines()) == 1 + 5


def test_own_ema_and_lr_finder_do_not_change_the_raw_weights():
    class DelayedFinder(LearningRateFinder):
        def on_fit_start(self, *_):
            self.has_run = False

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2 and not self.has_run:
                self.has_run = True
                self.lr_find(trainer, module)

    def train(*callbacks):
        states = []
        record = LambdaCallback(on_train_epoch_end=lambda _, m: states.append(copy.deepcopy(m.state_dict())))
        finder = DelayedFinder(num_training_steps=3, update_attr=False)
        fit(EMARegressor(), *callbacks, finder, record, max_epochs=4)
        return states

    assert_same(train(StoppingCallback()), train())


def test_average_follows_a_replaced_optimizer():
    def replace_optimizer(trainer, module):
        if trainer.current_epoch == 1:
            trainer.optimizers = [torch.optim.Adam(module.parameters(), 0.02)]

    callback = StoppingCallback()
    fit(Regressor(0), callback, LambdaCallback(on_train_epoch_start=replace_optimizer), max_epochs=3)
    assert callback.stopper.report.score < 0.9 * compute_loss(create_model())


def test_second_fit_continues_from_the_last_weights():
    class StatelessRegressor(Regressor):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.2)

    expected, stopper = EarlyStopping(None), EarlyStopping(None)
    fit(StatelessRegressor(), StoppingCallback(expected), max_epochs=20)
    trainer = fit(module := StatelessRegressor(), StoppingCallback(stopper))
    assert stopper.best_epoch < 15
    trainer.fit_loop.max_epochs = 20
    trainer.fit(module, *LOADERS)
    assert stopper.report.score == expected.report.score


@pytest.mark.parametrize(("step", "interval", "check_count"), [(8, 1.0, 4), (6, 0.5, 8), (6, 1.0, 4)])
def test_resume_runs_the_validation_that_the_checkpoint_precedes(step, interval, check_count):
    expected, resumed = EarlyStopping(None), EarlyStopping(None)
    checkpoint = ModelCheckpoint("out", "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(Regressor(), StoppingCallback(expected), checkpoint, max_epochs=4, val_check_interval=interval)
    options = {"max_epochs": 4, "val_check_interval": interval, "ckpt_path": f"out/step={step}.ckpt"}
    fit(Regressor(), StoppingCallback(resumed), **options)
    assert (resumed.report.check, resumed.report.epoch) == (check_count, 4)
    if step == 8:  # Within an epoch, Lightning does not resume the loader.
        assert_same(vars(resumed.report), vars(expected.report))


def test_resume_with_no_epochs_left_restores_the_best():
    expected, resumed, checkpoint = EarlyStopping(None), EarlyStopping(None), ModelCheckpoint("out", "last")
    fit(Regressor(), StoppingCallback(expected), checkpoint)
    fit(module := Regressor(), StoppingCallback(resumed), ckpt_path="out/last.ckpt")
    assert compute_loss(module) == pytest.approx(expected.best_score)


def test_second_module_does_not_replace_the_file_at_path():
    stopper = EarlyStopping(path="best.pt")
    fit(module := Regressor(), StoppingCallback(stopper), max_epochs=2)
    with pytest.raises(UsageError, match="overwrite=True"):
        fit(Regressor(0), StoppingCallback(stopper))
    assert_same(load("best.pt"), module.state_dict())


class RawOptimizerRegressor(Regressor):
    automatic_optimization = False

    def training_step(self, batch):
        (optimizer := self.optimizers(use_pl_optimizer=False)).zero_grad()
        self.manual_backward(super().training_step(batch))
        optimizer.step()


class StepLoggingRegressor(Regressor):
    def validation_step(self, batch):
        self.log("val_loss", mse_loss(self(batch[0]), batch[1]), on_step=True, on_epoch=True)


class EpochEndRegressor(Regressor):
    def validation_step(self, batch):
        pass

    def on_train_epoch_end(self):
        self.log("val_loss", compute_loss(self))


@pytest.mark.parametrize("module_class", [RawOptimizerRegressor, StepLoggingRegressor, EpochEndRegressor])
def test_every_way_to_step_and_log_gives_the_same_checks(module_class):
    expected, actual = StoppingCallback(), StoppingCallback()
    fit(Regressor(), expected, max_epochs=40)
    fit(module := module_class(), actual, max_epochs=40)
    assert actual.stopper.early_stop and actual.stopper.report.check == expected.stopper.report.check
    assert [compute_loss(module), actual.stopper.best_score] == pytest.approx(
        [expected.stopper.best_score] * 2
    )


def test_fit_without_validation_needs_a_monitor():
    with pytest.raises(UsageError, match="needs validation"):
        fit(EpochEndRegressor(), StoppingCallback(), loaders=LOADERS[:1])
    fit(
        EpochEndRegressor(),
        callback := StoppingCallback(monitor="val_loss"),
        loaders=LOADERS[:1],
        max_epochs=2,
    )
    assert callback.stopper.report.check == 2


def test_two_callbacks_save_and_resume_separately():
    def train(**options):
        stoppers = EarlyStopping(None), EarlyStopping(None, mode="max")
        checkpoint = ModelCheckpoint("out", "{epoch}", save_top_k=-1)
        fit(module := Regressor(), *map(StoppingCallback, stoppers), checkpoint, **options)
        assert compute_loss(module) == pytest.approx(stoppers[0].best_score)
        return [stopper.best_score for stopper in stoppers]

    assert train() == train(ckpt_path="out/epoch=9.ckpt")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_callback_can_be_copied_before_and_after_fit(duplicate):
    callback = duplicate(StoppingCallback(path="best.pt", plateau=True))
    fit(module := Regressor(), callback)
    stopper = duplicate(callback).stopper
    assert (stopper.why, stopper.best_path) == (callback.stopper.why, Path("best.pt").resolve())
    stopper.restore_best(fresh := Regressor())
    assert_same(fresh.state_dict(), module.state_dict())


@pytest.mark.parametrize(
    "arguments",
    [
        "{}",
        "{init_args: {monitor: val_loss, min_gain: 0.2}}",
        "{init_args: {stopper: {class_path: ignite_es.EarlyStopping, init_args: {average: true}}}}",
    ],
)
def test_callback_from_yaml(arguments, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    entry = f"{{class_path: {StoppingCallback.__module__}.StoppingCallback, {arguments[1:]}"
    Path("input.yaml").write_text(f"trainer: {{max_epochs: 2, callbacks: [{entry}]}}")
    options = {
        "args": ["--config", "input.yaml"],
        "trainer_defaults": QUIET,
        "seed_everything_default": False,
    }
    cli = LightningCLI(Regressor, run=False, **options)
    cli.trainer.fit(cli.model, *LOADERS)
    assert cli.trainer.callbacks[0].stopper.report.weights == "averaged"


def test_options_beside_a_stopper_are_rejected():
    with pytest.raises(UsageError, match="Pass monitor to the stopper"):
        StoppingCallback(EarlyStopping(), monitor="val_loss")


def test_standalone_package_gets_the_best_checkpoint():
    class StandaloneRegressor(pytorch_lightning.LightningModule):
        forward, training_step = Regressor.forward, Regressor.training_step
        validation_step, configure_optimizers = Regressor.validation_step, Regressor.configure_optimizers

    module, callback = StandaloneRegressor(), StoppingCallback()
    module.net, module.lr = create_model(), 0.02
    (trainer := pytorch_lightning.Trainer(callbacks=[callback], max_epochs=30, **QUIET)).fit(module, *LOADERS)
    score = compute_checkpoint_loss(trainer.checkpoint_callback.best_model_path)
    assert (score, len(trainer.callbacks)) == (pytest.approx(callback.stopper.best_score), 2)


def test_spawned_and_forked_processes_return_the_result(loopback):
    Path("script.py").write_text("""
import pytest
from tests.behavior.regression import X, Y
from tests.integrations.test_lightning_callback import *

if __name__ == "__main__":
    torch.set_num_threads(1)
    for strategy in ("ddp_fork", "ddp_spawn"):
        callback = StoppingCallback(path=f"{strategy}.pt")
        trainer = fit(module := Regressor(), callback, devices=2, strategy=strategy, max_epochs=60)
        scores = [compute_loss(module), compute_checkpoint_loss(trainer.checkpoint_callback.best_model_path)]
        assert scores == pytest.approx([callback.stopper.best_score] * 2)
        assert callback.stopper.reason == "diminishing_returns"
        assert_same(load(callback.stopper.best_path), module.state_dict())
    # The ranks validate different halves, and log without sync_dist.
    halves = DataLoader([(X[32:64], Y[32:64]), (X[64:], Y[64:])], batch_size=1)
    callback, checkpoint = StoppingCallback(), ModelCheckpoint("out", monitor="val_loss")
    options = {"devices": 2, "strategy": "ddp_fork", "max_epochs": 4, "loaders": [LOADERS[0], halves]}
    fit(Regressor(1e-3), callback, checkpoint, **options)
    assert compute_checkpoint_loss(checkpoint.best_model_path) == pytest.approx(callback.stopper.best_score)
""")
    run_python("script.py")


def test_checkpoint_of_weights_changed_after_validation_is_not_the_best():
    decay = LambdaCallback(on_train_epoch_end=lambda _, module: module.net[0].weight.data.mul_(0.9))
    stopper, checkpoint = EarlyStopping(3), ModelCheckpoint("out", monitor="val_loss")
    fit(Regressor(), StoppingCallback(stopper), decay, checkpoint)
    assert compute_checkpoint_loss(checkpoint.best_model_path) == pytest.approx(stopper.best_score)


def test_shared_checkpoint_callback_keeps_an_earlier_runs_better_file():
    checkpoint = ModelCheckpoint("out", monitor="val_loss")
    fit(Regressor(), StoppingCallback(EarlyStopping(3)), checkpoint)
    path = Path(checkpoint.best_model_path)
    fit(Regressor(0), StoppingCallback(EarlyStopping(3)), checkpoint)
    assert list(path.parent.iterdir()) == [path] == [Path(checkpoint.best_model_path)]


@pytest.mark.parametrize(
    "hook", ["on_validation_start", "on_validation_batch_start", "on_validation_batch_end"]
)
def test_resume_repeats_a_validation_that_raised(hook):
    failure = LambdaCallback(**{hook: lambda trainer, *_: trainer.global_step == 8 and raise_error()})
    with pytest.raises(RuntimeError, match="on purpose"):
        fit(
            Regressor(),
            StoppingCallback(),
            failure,
            ModelCheckpoint("out", save_on_exception=True, save_last=True),
        )
    fit(Regressor(), resumed := StoppingCallback(), max_epochs=4, ckpt_path="out/last.ckpt")
    fit(Regressor(), expected := StoppingCallback(), max_epochs=4)
    assert_same(vars(resumed.stopper.report), vars(expected.stopper.report))


def test_second_fit_with_the_same_checkpoint_callbacks_deletes_no_best():
    checkpoints = ModelCheckpoint("out", "top", "val_loss"), ModelCheckpoint("out", "latest-{epoch}")
    fit(Regressor(), StoppingCallback(EarlyStopping(3)), *checkpoints)
    paths = [Path(checkpoint.best_model_path) for checkpoint in checkpoints]
    fit(Regressor(0), StoppingCallback(EarlyStopping(3)), *checkpoints)
    assert all(path.exists() for path in paths) and len(list(Path("out").glob("latest-*"))) == 1


def test_resume_from_a_checkpoint_without_stopper_state_warns():
    fit(Regressor(), max_epochs=1).save_checkpoint("plain.ckpt")
    with pytest.warns(UserWarning, match="has no stopper state"):
        fit(Regressor(), StoppingCallback(), max_epochs=2, ckpt_path="plain.ckpt")


def test_validation_metric_logged_at_the_epoch_end_describes_the_best_weights():
    class LateRegressor(Regressor):
        def validation_step(self, batch):
            self.log("val_loss", abs(self.current_epoch - 1.0))

        def on_train_epoch_end(self):
            self.log("val_epoch_index", float(self.current_epoch))
            if self.current_epoch == 2:
                self.log("val_once", 1.0)

    metrics = fit(LateRegressor(), StoppingCallback(EarlyStopping(2))).callback_metrics
    assert metrics["val_epoch_index"] == 1 and metrics["val_once"].isnan()


@pytest.mark.parametrize("interval", [1, 2])
def test_resuming_a_completed_run_repeats_its_final_validation(interval):
    scores = []
    for ckpt_path in (None, "out/last.ckpt"):
        module, callback = Regressor(0.001), StoppingCallback()
        checkpoint = ModelCheckpoint("out", save_last=True, save_on_train_epoch_end=True)
        fit(module, callback, checkpoint, max_epochs=3, ckpt_path=ckpt_path, check_val_every_n_epoch=interval)
        assert compute_loss(module) == pytest.approx(callback.stopper.best_score)
        scores.append(callback.stopper.best_score)
    assert scores[0] == scores[1]
