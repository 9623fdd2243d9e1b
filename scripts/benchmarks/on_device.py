"""Time an epoch with its validation. The peers get the same tensors, already on the device, and default Adam.

`fit` also averages the weights and writes its run directory. Each workload runs in a separate process. The
processes compile concurrently, and are timed sequentially.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from statistics import geometric_mean, median

import torch
from device_workloads import REFERENCE_WORKLOADS, WORKLOADS
from lightning_peer import BenchmarkModule, create_trainer
from timing import Timer, print_header, print_row, silence_warnings
from workloads import Batches

from ignite_es import EarlyStopping, Task, fit
from ignite_es.reference.sparse_gcn import SparseGCN

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ALL_WORKLOADS = WORKLOADS | REFERENCE_WORKLOADS
COLUMNS = ["bare", "Lightning", "compile", "eager fit", "fit"]


class GraphBatches:
    """The full graph as one batch. Lightning would interpret a list as several data loaders."""

    def __init__(self, graph, split):
        self.graph, self.split = graph, split

    def __len__(self):
        return 1

    def __iter__(self):
        return iter([(self.graph.x, self.graph.edge_index, self.graph.y, self.graph[f"{self.split}_mask"])])


class Benchmark:
    """Each contender returns the seconds from its start to the end of each epoch's validation."""

    def __init__(self, name, size_fraction):
        self.workload = workload = ALL_WORKLOADS[name]
        self.is_graph = name == "gcn"
        self.epochs = 40 if self.is_graph else 4
        sample_count = workload.batch_size * max(1, round(size_fraction * workload.step_count))
        torch.manual_seed(0)
        splits = [workload.create_samples(n) for n in (sample_count, -(-sample_count // 4))]
        if self.is_graph:
            self.data = [splits[0].to(DEVICE)] * 2
            self.train, self.val = (GraphBatches(self.data[0], split) for split in ("train", "val"))
        else:
            self.data = [tuple(tensor.to(DEVICE) for tensor in split) for split in splits]
            self.train = Batches(*self.data[0], workload.batch_size, shuffle=True)
            self.val = Batches(*self.data[1], 4 * workload.batch_size)

    def create_components(self, create_model=None):
        torch.manual_seed(0)
        model = (create_model or self.workload.create_model)().to(DEVICE)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-4)
        step_count, is_scheduled = self.epochs * len(self.train), self.workload.is_scheduled
        scheduler = (
            torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count) if is_scheduled else None
        )
        return model, optimizer, scheduler

    def compute_loss(self, model, batch):
        if len(batch) == 2:
            return self.workload.loss(model(batch[0]), batch[1])
        x, edges, y, mask = batch
        return self.workload.loss(model(x, edges)[mask], y[mask])

    def train_plain_loop(self, components, epochs):
        (model, optimizer, scheduler), timer = components, Timer()
        for _ in range(epochs):
            model.train()
            for batch in self.train:
                optimizer.zero_grad()
                self.compute_loss(model, batch).backward()
                if self.workload.clip_norm:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), self.workload.clip_norm)
                optimizer.step()
                if scheduler:
                    scheduler.step()
            model.eval()
            with torch.no_grad():
                # item() synchronizes the device before the timestamp.
                sum(self.compute_loss(model, batch) for batch in self.val).item()
            timer.record_timestamp()
        return timer.timestamps

    def train_with_lightning(self):
        (model, optimizer, scheduler), timer = self.create_components(), Timer()

        def record_epoch_end():
            trainer.callback_metrics["val_loss"].item()  # Synchronizes the device.
            timer.record_timestamp()

        options = {"scheduler": scheduler, "log_batch_size": 1, "on_epoch_end": record_epoch_end}
        module = BenchmarkModule(model, optimizer, partial(self.compute_loss, model), **options)
        trainer = create_trainer(
            self.epochs,
            accelerator=DEVICE,
            enable_checkpointing=False,
            gradient_clip_val=self.workload.clip_norm,
            num_sanity_val_steps=2,  # Lightning's default. They run in the warm-up epoch.
        )
        trainer.fit(module, self.train, self.val)
        return timer.timestamps

    def run_fit(self, cuda_graph):
        """Return the timestamps, the trained weights, the peak reserved memory and the CUDA graph usage."""
        workload = self.workload
        model, optimizer, scheduler = self.create_components(
            self.is_graph and (lambda: SparseGCN(1433, 128, 64, 7))
        )
        train, val = self.data
        fields = {"loss": workload.loss, "optimizer": optimizer, "batch_size": workload.batch_size}
        fields |= {"scheduler": scheduler, "scheduler_every": "step"} if scheduler else {}
        options = {"clip_norm": workload.clip_norm, "cuda_graph": cuda_graph, "max_epochs": self.epochs}
        options |= {"average": True, "seed": 0, "device": DEVICE, "curves": False, "verbose": False}
        if DEVICE == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        timer = Timer()

        def record_epoch_end(*_):
            timer.record_timestamp()
            return {}

        with tempfile.TemporaryDirectory() as run_dir:
            task = Task(model=model, train=train, val=val, evaluate=record_epoch_end, **fields)
            result = fit(task, EarlyStopping(None), run_dir=run_dir, **options)
        return {
            "timestamps": timer.timestamps[: self.epochs],
            "weights": torch.cat([p.detach().flatten() for p in optimizer.param_groups[0]["params"]]).cpu(),
            "memory": torch.cuda.max_memory_reserved() if DEVICE == "cuda" else 1,
            "usage": result.cuda_graph,
        }


def get_epoch_seconds(timestamps):
    """Return the median epoch duration, excluding the first epoch, which is a warm-up."""
    return median(later - earlier for earlier, later in pairwise(timestamps))


def measure_workload(name, arguments, barrier, lock):
    silence_warnings()
    seconds, notes = {"compile": float("nan")}, []
    try:
        benchmark = Benchmark(name, arguments.fraction)
        if arguments.compile:
            compiled_components = benchmark.create_components()
            compiled_components[0].compile(mode="reduce-overhead")
            notes.append(f"compiles in {benchmark.train_plain_loop(compiled_components, 1)[0]:.0f} s")
    finally:
        barrier.wait()
    with lock:
        if arguments.compile:
            seconds["compile"] = get_epoch_seconds(
                benchmark.train_plain_loop(compiled_components, benchmark.epochs)
            )
            del compiled_components
            torch.compiler.reset()
        seconds["bare"] = get_epoch_seconds(
            benchmark.train_plain_loop(benchmark.create_components(), benchmark.epochs)
        )
        seconds["Lightning"] = get_epoch_seconds(benchmark.train_with_lightning())
        other_eager, eager, graphed = map(benchmark.run_fit, (False, False, "auto"))
        seconds |= {
            "eager fit": get_epoch_seconds(eager["timestamps"]),
            "fit": get_epoch_seconds(graphed["timestamps"]),
        }
        errors = [(run["weights"] - eager["weights"]).abs().mean() for run in (graphed, other_eager)]
        notes += [
            f"graph {graphed['usage']}",
            f"first epoch {graphed['timestamps'][0] - seconds['fit']:+.2f} s",
            f"{graphed['memory'] / eager['memory']:.2f} times the memory of the eager fit",
            f"weights differ from it by {errors[0]:.1e}, and those of another eager fit by {errors[1]:.1e}",
        ]
        cells = [f"{seconds[column]:.3g} ({seconds['bare'] / seconds[column]:.2f}x)" for column in COLUMNS]
        print_row(name, *cells, "; ".join(notes))
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(ALL_WORKLOADS)}")
    parser.add_argument(
        "--fraction", type=float, default=1, help="the fraction of each workload's step_count"
    )
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=DEVICE == "cuda")
    arguments = parser.parse_args()
    names, context = arguments.names or list(ALL_WORKLOADS), multiprocessing.get_context("spawn")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'no GPU'}\n")
    print_header("Seconds per epoch", *COLUMNS, "Notes")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        shared = arguments, manager.Barrier(len(names)), manager.Lock()
        futures = {name: pool.submit(measure_workload, name, *shared) for name in names}
        results = [future.result() for name, future in futures.items() if name in WORKLOADS]
        for name in futures.keys() - WORKLOADS:
            futures[name].result()
    for peer in COLUMNS[:3] if results else ():
        ratio = geometric_mean(seconds[peer] / seconds["fit"] for seconds in results)
        print(f"fit against {peer}, without the reference networks: {ratio:.2f}x")
