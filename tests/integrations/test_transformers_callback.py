"""In the Hugging Face Trainer, the host's best is the stopper's, and the host's options hold."""

import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import mse_loss

from ignite_es import EarlyStopping, UsageError
from ignite_es.integrations.transformers import StoppingCallback
from tests.behavior.regression import ExternalEMA, X, Y, compute_loss, create_model
from tests.helpers import raise_error

SAMPLES = [{"x": inputs, "labels": target} for inputs, target in zip(X, Y, strict=True)]


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = create_model()

    def forward(self, x, labels):
        return {"loss": mse_loss(output := self.net(x), labels), "logits": output}


def create_trainer(*callbacks, trainer_class=transformers.Trainer, inputs=None, **options):
    defaults = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 15, "use_cpu": True}
    defaults |= {
        "learning_rate": 0.02,
        "lr_scheduler_type": "constant",
        "disable_tqdm": True,
        "output_dir": "out",
    }
    data = {"train_dataset": SAMPLES[:32], "eval_dataset": SAMPLES[32:]} | (inputs or {"model": Regressor()})
    arguments = transformers.TrainingArguments(**defaults | options)
    return trainer_class(args=arguments, callbacks=list(callbacks), **data)


def create_callback(**hooks):
    def ignore_result(hook):
        return lambda *args, **kwargs: hook(*args, **kwargs) or None

    callback = transformers.TrainerCallback()
    vars(callback).update({event: ignore_result(hook) for event, hook in hooks.items()})
    return callback


def compute_checkpoint_loss(directory):
    (model := Regressor()).load_state_dict(load_file(Path(directory, "model.safetensors")))
    return compute_loss(model.net)


@pytest.mark.parametrize("learning_rate", [0.02, 1e-3], ids=["overfits", "still improving"])
@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 1},
        {"save_total_limit": 2, "load_best_model_at_end": True},
        {"save_strategy": "steps", "save_steps": 4, "save_total_limit": 1},
        {"save_strategy": "best", "metric_for_best_model": "loss"},
    ],
    ids=["limit", "load best", "steps", "best"],
)
def test_best_checkpoint_and_earlier_callbacks_have_the_best_weights(learning_rate, options):
    def export(args, state, control, model, **_):
        scores.extend([compute_loss(model.net), compute_checkpoint_loss(state.best_model_checkpoint)])
        scores.append(state.best_metric)

    scores, callback = [], StoppingCallback()
    trainer = create_trainer(
        create_callback(on_train_end=export), callback, learning_rate=learning_rate, **options
    )
    trainer.train()
    assert scores == pytest.approx([callback.stopper.best_score] * 3) and any(
        Path("out").glob("checkpoint-*")
    )
    assert pickle.loads(pickle.dumps(callback)).stopper.best_score == callback.stopper.best_score


def test_metric_for_best_model_is_the_default_monitor():
    inputs = {
        "model": Regressor(),
        "compute_metrics": lambda result: {"quality": float(result.predictions.mean())},
    }
    trainer = create_trainer(callback := StoppingCallback(), inputs=inputs, metric_for_best_model="quality")
    trainer.train()
    scores = [row["eval_quality"] for row in trainer.state.log_history if "eval_quality" in row]
    assert callback.stopper.best_score == trainer.state.best_metric == max(scores)


def test_search_ranks_a_trial_by_its_best_score():
    stopper = EarlyStopping(3)
    trainer = create_trainer(StoppingCallback(stopper), inputs={"model_init": Regressor}, save_strategy="no")
    best_run = trainer.hyperparameter_search(lambda _: {}, n_trials=1, backend="optuna")
    assert best_run.objective == stopper.best_score != stopper.report.score


@pytest.mark.parametrize("event", ["on_epoch_begin", "on_step_end", "on_prediction_step", "on_save"])
def test_interrupt_restores_the_best_weights_and_the_trainers_methods(event):
    failure = create_callback(
        **{event: lambda _, state, *a, **k: state.epoch >= 10 and raise_error(KeyboardInterrupt)}
    )
    trainer = create_trainer(StoppingCallback(stopper := EarlyStopping(None, average=True)), failure)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert (stopper.reason, compute_loss(trainer.model.net)) == (
        "interrupted",
        pytest.approx(stopper.best_score),
    )
    assert not {"evaluate", "_run_epoch", "save_model"} & vars(trainer).keys()


def test_final_evaluation_passes_through_log():
    class LoggingTrainer(transformers.Trainer):
        def log(self, logs, *args):
            if "eval_loss" in logs:
                logs["eval_rmse"] = logs["eval_loss"] ** 0.5
            super().log(logs, *args)

    callback = StoppingCallback(monitor="eval_rmse")
    (trainer := create_trainer(callback, trainer_class=LoggingTrainer, learning_rate=1e-3)).train()
    scores = [row["eval_rmse"] for row in trainer.state.log_history if "eval_rmse" in row]
    assert (len(scores), scores[-1], callback.stopper.best_weights) == (
        16,
        callback.stopper.best_score,
        "raw",
    )


def test_ema_swapped_by_a_callback_is_kept():
    def on_step_end(args, state, control, **_):
        ema.update()
        if control.should_evaluate:
            ema.swap_in()

    ema, stopper = ExternalEMA((model := Regressor()).net), EarlyStopping(3)
    swap = create_callback(on_step_end=on_step_end, on_evaluate=lambda *a, **k: ema.swap_out())
    options = {"eval_strategy": "steps", "eval_steps": 4}
    (trainer := create_trainer(swap, StoppingCallback(stopper), inputs={"model": model}, **options)).train()
    scores = [compute_loss(model.net), compute_checkpoint_loss(trainer.state.best_model_checkpoint)]
    assert scores == pytest.approx([stopper.best_score] * 2)


def test_resume_runs_the_evaluation_that_the_checkpoint_precedes():
    expected, resumed = EarlyStopping(None), EarlyStopping(None)
    options = {"save_strategy": "steps", "save_steps": 4}
    create_trainer(StoppingCallback(expected), **options).train()
    create_trainer(StoppingCallback(resumed), **options).train(f"out/checkpoint-{4 * expected.best_epoch}")
    assert (resumed.best_score, resumed.report.check) == (expected.best_score, 15)


def test_save_only_model_writes_no_stopper_state():
    create_trainer(StoppingCallback(), save_only_model=True, num_train_epochs=1).train()
    assert not any(Path("out").rglob("ignite_es.pt"))


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_lora_checkpoint_omits_the_base_model_and_resumes(bits):
    def train(checkpoint=None):
        quantization = bits and transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        base = transformers.AutoModelForCausalLM.from_pretrained(
            "base", quantization_config=quantization, device_map={"": "cpu"}
        )
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=1))
        inputs = {"model": model, "train_dataset": samples[:8], "eval_dataset": samples[8:]}
        stopper = EarlyStopping(None, mode="max")  # The best is then an early check.
        (trainer := create_trainer(StoppingCallback(stopper), inputs=inputs, num_train_epochs=3)).train(
            checkpoint
        )
        assert trainer.evaluate()["eval_loss"] == pytest.approx(stopper.best_score)
        return stopper.best_score

    torch.manual_seed(0)
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (8, 8)).repeat(2, 1)]
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained("base")
    assert train() == train("out/checkpoint-2")
    assert (
        Path("out/checkpoint-2/ignite_es.pt").stat().st_size
        < Path("base/model.safetensors").stat().st_size / 20
    )


def test_save_total_limit_keeps_the_checkpoint_to_resume_from():
    create_trainer(StoppingCallback(stopper := EarlyStopping(2)), save_total_limit=1).train()
    expected = {f"checkpoint-{step}" for step in (4 * stopper.best_epoch, stopper.report.step)}
    assert {path.name for path in Path("out").iterdir()} == expected


def test_on_save_gets_the_weights_of_the_checkpoint():
    def compare(args, state, control, model, **_):
        is_equal.append(
            compute_loss(model.net) == compute_checkpoint_loss(f"out/checkpoint-{state.global_step}")
        )

    is_equal = []
    create_trainer(
        create_callback(on_save=compare), StoppingCallback(average=0.5), num_train_epochs=3
    ).train()
    assert is_equal == [True] * 3


@pytest.mark.parametrize("change", ["later best at path", "overwritten checkpoint", "no stopper state"])
def test_best_checkpoint_reproduces_best_metric_after_a_resume(change):
    def train(checkpoint=None, **options):
        stopper = EarlyStopping(None, path="best.pt" if change == "later best at path" else None)
        options |= {"save_only_model": change == "no stopper state"}
        (trainer := create_trainer(StoppingCallback(stopper), **options)).train(checkpoint)
        return trainer.state

    first = train()
    if change == "overwritten checkpoint":
        train(learning_rate=0, max_steps=first.best_global_step)
    state = train("out/checkpoint-4" if change == "later best at path" else "out/checkpoint-56")
    assert [compute_checkpoint_loss(state.best_model_checkpoint), state.best_metric] == pytest.approx(
        [first.best_metric] * 2
    )


def test_search_objective_can_read_timings():
    trainer = create_trainer(StoppingCallback(), inputs={"model_init": Regressor}, num_train_epochs=1)
    best_run = trainer.hyperparameter_search(
        lambda _: {}, lambda metrics: metrics["eval_runtime"], 1, backend="optuna"
    )
    assert best_run.objective > 0


def test_resume_from_the_added_best_checkpoint_continues_from_the_last_step():
    def train(epochs, checkpoint=None):
        stopper = EarlyStopping(None)
        trainer = create_trainer(StoppingCallback(stopper), num_train_epochs=epochs, save_strategy="steps")
        trainer.train(checkpoint)
        return stopper.report.score, trainer.state.best_model_checkpoint

    path = train(15)[1]
    assert Path(path).match("checkpoint-*-best") and train(17, path)[0] == train(17)[0]


def test_save_total_limit_drops_a_best_that_the_final_validation_superseded():
    options = {"eval_strategy": "steps", "eval_steps": 8, "num_train_epochs": 3, "learning_rate": 1e-3}
    create_trainer(StoppingCallback(), save_total_limit=1, **options).train()
    assert {path.name for path in Path("out").iterdir()} == {"checkpoint-12", "checkpoint-12-best"}


def test_second_run_in_a_directory_keeps_the_best_checkpoint_of_the_first():
    for learning_rate in (1e-3, 2e-3):
        create_trainer(StoppingCallback(), num_train_epochs=3, learning_rate=learning_rate).train()
    names = {path.name for path in Path("out").glob("*-best")}
    assert names == {"checkpoint-12-best", "checkpoint-12-v1-best"}


@pytest.mark.parametrize("load_best", [False, True])
def test_resuming_a_finished_run_keeps_its_latest_checkpoint(load_best):
    options = {"num_train_epochs": 3, "learning_rate": 1e-3, "load_best_model_at_end": load_best}
    for should_resume in (False, True, True):
        create_trainer(StoppingCallback(), save_total_limit=1, **options).train(should_resume)
        assert {path.name for path in Path("out").iterdir()} == {"checkpoint-12", "checkpoint-12-best"}


@pytest.mark.parametrize(("val_size", "epoch_count"), [(4, 50), (16, 6), (8, 1)])
def test_evaluation_interval_is_selected_if_the_user_has_not(val_size, epoch_count):
    inputs = {"model": Regressor(), "eval_dataset": SAMPLES[32 : 32 + val_size]}
    options = {"eval_strategy": "no", "save_strategy": "no", "num_train_epochs": epoch_count}
    callback = StoppingCallback(EarlyStopping(patience=None))
    (trainer := create_trainer(callback, inputs=inputs, **options)).train()
    steps = [row["step"] for row in trainer.state.log_history if "eval_loss" in row]
    assert steps[-1] == trainer.state.max_steps and len(steps) == callback.stopper.report.check
    validation_work, training_work = len(steps) * val_size, 3 * 32 * epoch_count
    assert validation_work < (validation_work + training_work) / 5
    assert len(steps) >= epoch_count // 2
    assert trainer.args.eval_strategy == "no" and trainer.args.eval_steps is None


def test_explicit_eval_steps_are_kept_and_too_few_evaluations_warn():
    options = {"eval_strategy": "no", "save_strategy": "no", "num_train_epochs": 2}
    callback = StoppingCallback(EarlyStopping(patience=None))
    create_trainer(callback, eval_steps=1, **options).train()
    assert callback.stopper.report.check == callback.stopper.report.step
    inputs = {"model": Regressor(), "eval_dataset": SAMPLES * 4}
    with pytest.warns(UserWarning, match="limited to 1 in 2 epochs"):
        create_trainer(callback, inputs=inputs, **options).train()
    assert callback.stopper.why == "the epoch limit was reached"


def test_trainer_without_validation_data_is_rejected():
    inputs = {"model": Regressor(), "eval_dataset": None}
    with pytest.raises(UsageError, match="eval_dataset"):
        create_trainer(StoppingCallback(), inputs=inputs, eval_strategy="no").train()
