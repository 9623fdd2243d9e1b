"""The saved weights are exactly the evaluated ones, and a restore is atomic."""

import copy

import numpy as np
import pytest
import torch
from ignite.engine import Events
from torch import nn
from torch.nn.utils import prune

from ignite_es import EarlyStopping, UsageError
from tests import zoo
from tests.helpers import CheckIndexModel, assert_same, create_engines, get_check_index, load, raise_error
from tests.loops import compute_validation_loss


class ExtraStateModule(nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.state = {"counts": counts}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros, bytearray, lambda size: [0] * size])
def test_extra_state_is_never_shared_with_the_model(zeros, in_memory):
    model, stopper = ExtraStateModule(zeros(1)), EarlyStopping(path="best.pt", in_memory=in_memory)
    stopper(1, model)
    for _ in range(2):
        model.state["counts"][0] += 5
        stopper.restore_best(model)
        assert model.state["counts"][0] == 0


def test_restore_with_lazy_layer_initialized_after_best_check():
    model, stopper = zoo.LazyModel(), EarlyStopping()
    stopper(compute_validation_loss(model), model)
    model.unused(torch.ones(1, 4))
    nn.init.zeros_(model.used.weight)
    stopper.restore_best(model)
    assert (compute_validation_loss(model), model.unused.weight.shape) == (stopper.best_score, (3, 4))


def test_restore_with_uninitialized_lazy_graph_layer():
    layers = pytest.importorskip("torch_geometric.nn")
    model, new_model = (nn.ModuleList(layers.Linear(-1, 2) for _ in range(2)) for _ in range(2))
    model[0](torch.ones(1, 4))
    stopper = EarlyStopping(path="best.pt")
    stopper(1, model)
    new_model.load_state_dict(load("best.pt"))
    assert stopper.restore_best(model) and torch.equal(new_model[0].weight, model[0].weight)


@pytest.mark.parametrize("is_pruned_first", [False, True])
def test_restore_after_pruning_is_applied_or_removed(is_pruned_first):
    model, stopper = zoo.create_mlp_with(), EarlyStopping()
    if is_pruned_first:
        prune.l1_unstructured(model[0], "weight", 0.5)
    stopper(compute_validation_loss(model), model)
    prune.l1_unstructured(model[0], "weight", 0.5)
    if is_pruned_first:
        prune.remove(model[0], "weight")
    nn.init.zeros_(model[2].weight)
    stopper.restore_best(model)
    assert compute_validation_loss(model) == stopper.best_score


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.append(nn.Linear(3, 3)),
        lambda model: model.pop(2),
        lambda model: model.__setitem__(2, nn.Linear(8, 5)),
        lambda model: nn.utils.parametrizations.orthogonal(model[2]),
    ],
)
def test_incompatible_model_is_left_unchanged(change):
    model, stopper = zoo.create_mlp_with(), EarlyStopping()
    stopper(compute_validation_loss(model), model)
    nn.init.zeros_(model[0].weight)
    change(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UsageError, match="do not fit"):
        stopper.restore_best(model)
    assert_same(model.state_dict(), before)
    assert (
        stopper.restore_best(new_model := zoo.create_mlp_with())
        and compute_validation_loss(new_model) == stopper.best_score
    )


def test_failed_restore_does_not_mask_original_error():
    model = CheckIndexModel()
    trainer, evaluator = create_engines([1, 2], model)
    EarlyStopping().attach(trainer, evaluator, model)
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: [delattr(model, "count"), raise_error()])
    with pytest.raises(RuntimeError, match="on purpose"), pytest.warns(UserWarning, match="do not fit"):
        trainer.run([0], max_epochs=2)


class MergingLinear(nn.Linear):
    """Merges an adapter into its weight in eval mode, as LoRA layers do."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1 if mode else 1
        return super().train(mode)


@pytest.mark.parametrize("is_training_at_the_end", [False, True])
def test_weights_are_restored_in_mode_of_evaluation(is_training_at_the_end):
    model, stopper = MergingLinear(6, 3), EarlyStopping()
    nn.init.constant_(model.weight, 2)
    stopper(1, model.eval())
    nn.init.zeros_(model.train(is_training_at_the_end).weight)
    stopper.restore_best(model)
    assert model.training == is_training_at_the_end and (model.eval().weight == 3).all()


def test_restore_preserves_mode_of_each_module():
    model, stopper = zoo.create_mlp_with(nn.BatchNorm1d(8).eval()), EarlyStopping()
    stopper(1, model)
    stopper.restore_best(model)
    assert [layer.training for layer in model] == [True, True, False, True]


@pytest.mark.parametrize("event", [Events.EPOCH_COMPLETED, Events.COMPLETED])
def test_weights_swapped_in_by_handler_for_validation_are_saved(event):
    model = CheckIndexModel()
    trainer, evaluator = create_engines([3, 1, 2], model)
    evaluator.add_event_handler(Events.STARTED, lambda: model.set_check_index(model.check_index + 100))
    evaluator.add_event_handler(event, lambda: model.set_check_index(model.check_index - 100))
    stopper = EarlyStopping().attach(trainer, evaluator, model, checkpoint_dir="run")
    trainer.run([0], max_epochs=3)
    assert (model.check_index, get_check_index(stopper.best_path)) == (102, 102)
