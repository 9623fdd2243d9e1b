"""Benchmark large and pretrained models against `torch.save`, Lightning and the Hugging Face Trainer.

`pause` reads /proc, so it needs Linux. The others download distilgpt2 and MiniLM.
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from ignite.engine import Engine, Events
from memory import create_gigabyte_model, read_memory_mb
from timing import Timer, measure_median_seconds, run_alternately, run_in_process, time_call

from ignite_es import EarlyStopping, StoppingEvents, fit

EXAMPLES = Path(__file__).parents[1] / "examples"
CHECK_COUNT = 7


def measure_ignite_pause(output_directory, epoch_seconds):
    model, pauses = create_gigabyte_model(), []
    initial_mb = read_memory_mb("VmRSS")
    trainer = Engine(lambda *_: time.sleep(epoch_seconds))
    evaluator = Engine(lambda engine, _: engine.state.metrics.update(loss=-trainer.state.epoch))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: pauses.append(time_call(evaluator.run, [0])))
    EarlyStopping().attach(trainer, evaluator, model, checkpoint_dir=output_directory)
    trainer.run([0], max_epochs=CHECK_COUNT)
    print(
        f"ignite_es, epochs of {epoch_seconds} s: {median(pauses):.3f} s (the first {pauses[0]:.2f} s), "
        f"peak +{read_memory_mb('VmHWM') - initial_mb:.0f} MB, "
        f"after the saves +{read_memory_mb('VmRSS') - initial_mb:.0f} MB"
    )


def measure_torch_save(output_directory):
    weights = create_gigabyte_model().state_dict()
    seconds = measure_median_seconds(torch.save, weights, f"{output_directory}/best.pt", repeats=CHECK_COUNT)
    print(f"torch.save: {seconds:.3f} s")


def measure_lightning_pause(output_directory):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning_peer import BenchmarkModule, create_trainer

    class TimedCheckpoint(ModelCheckpoint):
        def on_validation_end(self, *arguments):
            pauses.append(time_call(super().on_validation_end, *arguments))

    model, pauses = create_gigabyte_model(), []
    module = BenchmarkModule(
        model,
        torch.optim.SGD(model.parameters()),
        compute_loss=lambda _: None,
        compute_score=lambda _: -float(module.current_epoch),
        monitor="loss",
        log_batch_size=1,
    )
    checkpoint = TimedCheckpoint(
        output_directory, monitor="loss", save_weights_only=True, save_on_train_epoch_end=False
    )
    create_trainer(CHECK_COUNT, callbacks=checkpoint, accelerator="auto").fit(module, [0], [0])
    print(f"Lightning's ModelCheckpoint: {median(pauses):.3f} s")


def measure_pauses(_):
    for target, *arguments in [
        (measure_ignite_pause, 5),
        (measure_ignite_pause, 0.2),
        (measure_torch_save,),
        (measure_lightning_pause,),
    ]:
        with tempfile.TemporaryDirectory() as output_directory:
            run_in_process(target, output_directory, *arguments)


def measure_lora(output_directory):
    """A check's cost is the time from the end of an epoch to the start of the next, minus validation."""
    timer, task = Timer(), runpy.run_path(f"{EXAMPLES}/lora.py")["task"]("distilbert/distilgpt2")

    def attach_timers(trainer, evaluator):
        for engine, event in (
            (trainer, Events.ITERATION_COMPLETED(every=len(task.train) * 4 // 5)),
            (evaluator, Events.EPOCH_STARTED | Events.EPOCH_COMPLETED),
            (trainer, Events.EPOCH_STARTED | StoppingEvents.FINISHING),
        ):
            engine.add_event_handler(event, timer.record_timestamp)

    stopper = EarlyStopping(None, keep="trainable", average=True)
    fit(
        task, stopper, max_epochs=5, run_dir=output_directory, handlers=[attach_timers], verbose=False, seed=0
    )
    checks = [timer.timestamps[index : index + 4] for index in range(1, 17, 4)]
    adapter_bytes = sum(parameter.nbytes for parameter in task.model.parameters() if parameter.requires_grad)
    file_bytes = sum(
        path.stat().st_size for path in Path(output_directory).iterdir() if path.suffix in (".pt", ".json")
    )
    print(
        f"LoRA: {file_bytes / adapter_bytes:.1f} times the adapter's {adapter_bytes / 1e6:.2f} MB, ", end=""
    )
    check_seconds = median(end - start - (val_end - val_start) for start, val_start, val_end, end in checks)
    print(f"{1e3 * check_seconds:.0f} ms per check")


def measure_fine_tuning(output_directory, name="sentence-transformers/all-MiniLM-L6-v2", epochs=3):
    """Both trainers use the same batches and no dropout, validate each epoch, and save each new best."""
    import transformers
    from torch.utils.data import DataLoader

    from ignite_es import Task

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    collate = transformers.DataCollatorWithPadding(tokenizer)
    samples = runpy.run_path(f"{EXAMPLES}/text_classifier.py")["create_samples"](tokenizer)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    val, train = ([samples[index] for index in indices] for indices in order.tensor_split([120]))

    def create_components():
        torch.manual_seed(0)
        options = {"num_labels": 3, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)
        optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
        return (
            model,
            optimizer,
            transformers.get_linear_schedule_with_warmup(optimizer, 9, epochs * len(train) // 16),
        )

    def train_with_fit(repeat_index):
        run_dir = f"{output_directory}/fit{repeat_index}"
        model, optimizer, scheduler = create_components()
        loaders = {
            split: DataLoader(split_samples, 16, collate_fn=collate)
            for split, split_samples in (("train", train), ("val", val))
        }
        task = Task(model=model, optimizer=optimizer, scheduler=scheduler, **loaders)
        timer = Timer()
        result = fit(
            task, EarlyStopping(None), max_epochs=epochs, clip_norm=1.0, run_dir=run_dir, verbose=False
        )
        return timer.get_elapsed_seconds(), result.best_score

    def train_with_trainer(repeat_index):
        model, *optimizers = create_components()
        options = {
            "per_device_train_batch_size": 16,
            "per_device_eval_batch_size": 16,
            "num_train_epochs": epochs,
        }
        options |= {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        options |= {
            "train_sampling_strategy": "sequential",
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
        }
        arguments = transformers.TrainingArguments(f"{output_directory}/trainer{repeat_index}", **options)
        trainer = transformers.Trainer(model, arguments, collate, train, val, optimizers=tuple(optimizers))
        trainer.remove_callback(transformers.PrinterCallback)
        return time_call(trainer.train), trainer.state.best_metric

    runs = run_alternately([train_with_fit, train_with_trainer], 3, pass_index=True)
    for label, results in zip(("fit", "Trainer"), runs, strict=True):
        print(
            f"{label}: {median(seconds for seconds, _ in results):.1f} s, validation loss {results[0][1]:.6f}"
        )


if __name__ == "__main__":
    benchmarks = {"pause": measure_pauses, "lora": measure_lora, "fine_tuning": measure_fine_tuning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            benchmarks[name](temporary_directory)
