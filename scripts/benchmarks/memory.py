"""Measure memory and the pause at a check: for a 1 GB model, 10,000 checks, and ten times the data.

Each measurement runs in a separate process. It reads /proc, so it needs Linux.
"""

import re
import tempfile
from pathlib import Path
from statistics import median

import torch
from ignite.engine import Events
from overheads import create_mlp_task, fit_quietly
from timing import Timer, run_in_process, time_call
from torch import nn

from ignite_es import EarlyStopping


def read_memory_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def create_gigabyte_model():
    return nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16)))


def measure_large_model(label, to_file, in_memory):
    model = create_gigabyte_model()
    initial_mb = read_memory_mb("VmRSS")
    with tempfile.TemporaryDirectory() as directory:
        stopper = EarlyStopping(path=f"{directory}/best.pt" if to_file else None, in_memory=in_memory)
        improving_seconds = median(
            time_call(lambda score=score: stopper(score, model)) for score in (5, 4, 3, 2, 1)
        )
        non_improving_seconds = time_call(lambda: stopper(9, model))
        idle_mb = read_memory_mb("VmRSS") - initial_mb
        stopper.restore_best(model)
    peak_mb = read_memory_mb("VmHWM") - initial_mb
    print(f"1 GB, {label}: peak +{peak_mb:.0f} MB, between checks +{idle_mb:.0f} MB, ", end="")
    print(f"pause {improving_seconds:.2f} s at a new best, {non_improving_seconds * 1e3:.2f} ms otherwise")


def measure_fit_checks():
    timer, measurements = Timer(), []

    def attach_handlers(trainer, evaluator):
        # Every check is a new best, which is the worst case.
        evaluator.add_event_handler(
            Events.COMPLETED, lambda engine: engine.state.metrics.update(loss=-trainer.state.epoch)
        )
        every_1000_epochs = Events.EPOCH_COMPLETED(every=1000)
        trainer.add_event_handler(
            every_1000_epochs,
            lambda: measurements.append((timer.get_elapsed_seconds(), read_memory_mb("VmRSS"))),
        )

    fit_quietly(create_mlp_task((20, 32, 2), 64, 64), max_epochs=10_000, handlers=[attach_handlers])
    for label, (start, _), (end, memory) in (
        ("1,001-2,000", *measurements[:2]),
        ("9,001-10,000", *measurements[-2:]),
    ):
        print(f"fit, checks {label}: {end - start:.2f} ms per step and check, {memory:.1f} MB")


def measure_plain_loop_checks():
    model, stopper = create_mlp_task((20, 32, 2), 1, 1).model, EarlyStopping()
    for block in range(10):
        seconds = time_call(lambda block=block: [stopper(-1000 * block - n, model) for n in range(1000)])
        if block in (1, 9):
            print(
                f"Plain loop, up to check {1000 * (block + 1)}: {seconds:.3f} ms, "
                f"{read_memory_mb('VmRSS'):.1f} MB"
            )


def measure_data_scaling(sample_count):
    fit_quietly(create_mlp_task((784, 64, 10), 640, 64), max_epochs=1)
    initial_mb = read_memory_mb("VmRSS")
    seconds = fit_quietly(
        create_mlp_task((784, 64, 10), sample_count, sample_count // 4), max_epochs=3
    ).train_seconds
    data_mb = 1.25 * sample_count * 784 * 4 / 2**20
    peak_mb = read_memory_mb("VmHWM") - initial_mb
    print(f"{sample_count} samples of {data_mb:.0f} MB: {seconds:.2f} s, peak +{peak_mb:.0f} MB")


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads")
    for target, *arguments in [
        (measure_large_model, "in memory", False, True),
        (measure_large_model, "in memory and on disk", True, True),
        (measure_large_model, "on disk only", True, False),
        (measure_plain_loop_checks,),
        (measure_fit_checks,),
        (measure_data_scaling, 50_000),
        (measure_data_scaling, 500_000),
    ]:
        run_in_process(target, *arguments)
