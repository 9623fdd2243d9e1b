"""Two processes that do not treat the stopper alike."""

from pathlib import Path

from tests.helpers import run_python


def test_rank_local_buffers_are_kept_and_a_rank_zero_stopper_raises(loopback):
    Path("script.py").write_text("""
import pytest, torch, torch.distributed as dist
from pathlib import Path
from ignite_es import EarlyStopping, UsageError
from ignite_es.stopping import controller

def run_rank(rank):
    dist.init_process_group("gloo", Path("store").resolve().as_uri(), world_size=2, rank=rank)
    model = torch.nn.BatchNorm1d(1)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    model.register_buffer("cache", torch.full((2 + rank,), rank), persistent=False)
    model.register_buffer("queue", torch.tensor(rank))
    model.running_mean.fill_(rank)
    stopper = EarlyStopping().watch(wrapped)
    stopper(lambda: model.running_mean.item())
    assert (stopper.best_score, model.running_mean.item()) == (0, rank)
    stopper.restore_best()
    assert (model.cache.tolist(), model.queue, model.running_mean) == ([rank] * (2 + rank), rank, 0)

    controller.MIN_RANK_TIMEOUT_SECONDS = 0.2
    if rank == 0:
        with pytest.raises(UsageError, match="distributed=False"):
            EarlyStopping()(1.0, model)
    dist.barrier()

torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
""")
    run_python("script.py")
