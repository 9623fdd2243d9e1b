"""For any model, loop, options and end condition, the model and the file evaluate to `best_score`."""

import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from ignite_es import EarlyStopping, Plateau
from tests import zoo
from tests.helpers import NAN, load, raise_error
from tests.loops import (
    LOOP_RUNNERS,
    Experiment,
    LoopExit,
    compute_validation_loss,
    run_fit_with_async_validation,
)

EXCEPTIONS = {"error": RuntimeError, "ctrl-c": KeyboardInterrupt}


@pytest.fixture
def single_rank_group(tmp_path, loopback):
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def trigger_end_condition(end_condition, model):
    if end_condition in ("break", *EXCEPTIONS):
        raise_error(EXCEPTIONS.get(end_condition, LoopExit))
    for parameter in model.parameters() if end_condition == "nan" else ():
        if not torch.nn.parameter.is_lazy(parameter):
            parameter.data.fill_(NAN)


@pytest.mark.parametrize("name", zoo.MODEL_FACTORIES)
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    loop=st.sampled_from(LOOP_RUNNERS),
    average=st.booleans(),
    plateau=st.sampled_from([None, {}, {"rewind": True}]),
    in_memory=st.booleans(),
    end_condition=st.sampled_from(["patience", "epochs", "break", "nan", *EXCEPTIONS]),
    last_step=st.integers(11, 29),
    seed=st.integers(0, 9),
)
def test_restored_and_saved_weights_reproduce_best_score(
    single_rank_group, name, loop, average, plateau, in_memory, end_condition, last_step, seed
):
    assume(plateau is None or loop is not run_fit_with_async_validation)
    torch.manual_seed(seed)
    model, path = zoo.create_wrapped_model(name), Path(tempfile.mkdtemp(dir="."), "best.pt")
    options = {"average": average, "plateau": plateau is not None and Plateau(1, **plateau)}
    stopper = EarlyStopping(
        1 if end_condition == "patience" else 3, path=path, in_memory=in_memory, **options
    )
    experiment = Experiment(model, torch.optim.SGD(model.parameters(), 0.9), epochs=8)
    experiment.after_step = lambda step: step == last_step and trigger_end_condition(end_condition, model)
    with pytest.raises(EXCEPTIONS[end_condition]) if end_condition in EXCEPTIONS else nullcontext():
        loop(stopper, experiment)
        trigger_end_condition(
            end_condition if end_condition in EXCEPTIONS else None, model
        )  # The run stopped before that step.

    new_model = zoo.MODEL_FACTORIES[name]()
    new_model.load_state_dict(load(path))
    assert compute_validation_loss(model) == compute_validation_loss(new_model) == stopper.best_score
    assert stopper.best_score <= min(report.score for report in experiment.reports[:1] + experiment.reports)
