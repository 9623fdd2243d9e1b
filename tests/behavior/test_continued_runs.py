"""A run's scores must come from the same validation, and from the model whose weights are saved."""

import copy
import itertools

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from ignite_es import EarlyStopping, UsageError
from ignite_es.integrations.lightning import StoppingCallback
from tests.helpers import assert_same
from tests.integrations.hosts import TRAIN, VAL, Net, create_lightning_trainer

OTHER_VAL = TRAIN[: len(VAL)]


@torch.no_grad()
def compute_loss(model, samples):
    return model(**next(iter(DataLoader(samples, 99))))["loss"].item()


def train_batch(model, optimizer, batch):
    optimizer.zero_grad()
    model(**batch)["loss"].backward()
    optimizer.step()


def create_plain_stages(stopper, model, compute_score=compute_loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run_stage(samples):
        stopper.watch(model, optimizer)
        for _ in range(3):
            for batch in DataLoader(TRAIN, 32):
                train_batch(model, optimizer, batch)
            stopper(lambda: compute_score(model, samples))
        stopper.restore_best()

    return run_stage


def create_ignite_stages(stopper, model):
    optimizer, validation_sets = torch.optim.SGD(model.parameters(), 0.1), []
    trainer = Engine(lambda _, batch: train_batch(model, optimizer, batch))
    evaluator = Engine(lambda engine, batch: engine.state.metrics.update(loss=compute_loss(model, batch)))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation_sets[-1]))
    stopper.attach(trainer, evaluator, model, optimizer=optimizer)

    def run_stage(samples):
        validation_sets.append([samples])
        trainer.state.max_epochs = trainer.state.epoch + 3
        trainer.run(DataLoader(TRAIN, 32), max_epochs=trainer.state.max_epochs)

    return run_stage


def create_lightning_stages(stopper, model):
    trainer = create_lightning_trainer(stopper, enable_checkpointing=False)

    def run_stage(samples):
        trainer.fit_loop.max_epochs = trainer.current_epoch + 3
        trainer.fit(model, DataLoader(TRAIN, 32), DataLoader(samples, 99))

    return run_stage


@pytest.fixture(params=[create_plain_stages, create_ignite_stages, create_lightning_stages])
def create_stages(request):
    return request.param


@pytest.mark.parametrize("average", [False, True])
def test_other_validation_data_is_rejected_until_reset(create_stages, average):
    stopper, model = EarlyStopping(patience=None, average=average), Net()
    (run_stage := create_stages(stopper, model))(VAL)
    best_score = stopper.best_score
    for _ in range(2):
        with pytest.raises(UsageError, match=r"cannot continue.*reset\(\)"):
            run_stage(OTHER_VAL)
    stopper.restore_best()
    assert stopper.best_score == best_score == pytest.approx(compute_loss(model, VAL))
    stopper.reset()
    run_stage(OTHER_VAL)
    assert stopper.best_score == pytest.approx(compute_loss(model, OTHER_VAL))


@pytest.mark.parametrize("average", [False, True])
def test_copy_of_the_validation_data_continues_the_run_unchanged(create_stages, average):
    outcomes = []
    for second_samples in (VAL, copy.deepcopy(VAL)):
        stopper, model = EarlyStopping(patience=None, average=average), Net()
        (run_stage := create_stages(stopper, model))(VAL)
        run_stage(second_samples)
        outcomes.append([[row["score"] for row in stopper.history], model.state_dict()])
    assert len(outcomes[1][0]) == 6
    assert_same(*outcomes)


def test_random_validation_continues():
    stopper, noise = EarlyStopping(patience=None), itertools.cycle([0.0, 0.1, 0.2])
    run_stage = create_plain_stages(stopper, Net(), lambda *inputs: compute_loss(*inputs) + next(noise))
    run_stage(VAL)
    run_stage(list(VAL))
    assert len(stopper.history) == 6


def test_validation_of_swapped_weights_continues():
    stopper, swapped_state = EarlyStopping(patience=None), Net().state_dict()

    def compute_swapped_loss(model, samples):
        raw_state = copy.deepcopy(model.state_dict())
        model.load_state_dict(swapped_state)
        loss = compute_loss(model, samples)
        model.load_state_dict(raw_state)
        return loss

    run_stage = create_plain_stages(stopper, Net(), compute_swapped_loss)
    run_stage(VAL)
    swapped_state["layers.2.weight"].mul_(2)
    run_stage(list(VAL))
    assert len(stopper.history) == 6


def test_stopper_reports_the_average_of_another_stopper():
    plain, averaging = EarlyStopping(patience=1), EarlyStopping(patience=1, average=True)
    trainer = create_lightning_trainer(averaging, 2, [StoppingCallback(plain)], enable_checkpointing=False)
    trainer.fit(Net(), DataLoader(TRAIN, 8), DataLoader(VAL, 99))
    assert plain.report.score == averaging.report.score
    assert plain.report.weights == "averaged"


def test_step_limit_is_named():
    stopper = EarlyStopping(patience=None)
    trainer = create_lightning_trainer(stopper, max_steps=13, enable_checkpointing=False)
    trainer.fit(Net(), DataLoader(TRAIN, 8), DataLoader(VAL, 99))
    assert stopper.why.startswith("the step limit was reached")


@pytest.mark.parametrize(
    ("samples", "warning_count"),
    [(OTHER_VAL, 1), (VAL, 0), (VAL[:9], 0)],
    ids=["other", "same", "shorter batch"],
)
def test_resume_with_other_validation_data_warns(samples, warning_count, recwarn):
    first, resumed, model = EarlyStopping(patience=None), EarlyStopping(patience=None), Net()
    create_plain_stages(first, model)(VAL)
    resumed.load_state_dict(first.state_dict())
    create_plain_stages(resumed, model)(samples)
    assert len(resumed.history) == 6
    assert sum("first validation sample" in str(item.message) for item in recwarn) == warning_count


@pytest.mark.filterwarnings("error::UserWarning")
def test_resume_with_shuffled_validation_data_does_not_warn():
    first, resumed, model = EarlyStopping(patience=None), EarlyStopping(patience=None), Net()
    offsets = itertools.count()

    def compute_rotated_loss(model, samples):
        offset = next(offsets)
        return compute_loss(model, samples[offset:] + samples[:offset])

    create_plain_stages(first, model, compute_rotated_loss)(VAL)
    resumed.load_state_dict(first.state_dict())
    create_plain_stages(resumed, model, compute_rotated_loss)(VAL)
    assert len(resumed.history) == 6


def test_validation_of_a_copy_with_other_weights_is_rejected():
    model, inputs = torch.nn.Linear(2, 1), torch.ones(1, 2)
    ema, trainer = AveragedModel(model), Engine(lambda *_: None)
    assert not EarlyStopping().watch(model)(lambda: ema(inputs).item())
    model.reset_parameters()
    assert not EarlyStopping().watch(ema)(lambda: ema(inputs).item() + 0 * len(model.weight))
    with pytest.raises(UsageError, match="another Linear"):
        EarlyStopping().watch(model)(lambda: ema(inputs).item())
    evaluator = create_supervised_evaluator(ema)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([(inputs, inputs)]))
    EarlyStopping().attach(trainer, evaluator, model)
    with pytest.raises(UsageError, match="another Linear"):
        trainer.run([0])
