import pytest
import torch
from ignite.engine import Events
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from ignite_es import EarlyStopping, TensorBoardCurves
from tests.helpers import CheckIndexModel, create_engines, create_event_handler, quick_fit, read_curves


def test_curves_are_logged_on_user_engines():
    model = CheckIndexModel()
    trainer, evaluator = create_engines([0.5, 0.25, 0.75], model)
    stopper = EarlyStopping(1).attach(trainer, evaluator, model)
    TensorBoardCurves("run").attach(stopper, torch.optim.SGD(model.parameters(), 0.5))
    trainer.run([0], max_epochs=9)
    logged = read_curves("run")
    assert logged["loss/validation"] == [(1, 0.5), (2, 0.25), (3, 0.75)]
    assert (logged["stopping/counter"][-1], logged["stopping/best_score"][-1]) == ((3, 1), (3, 0.25))
    assert logged["learning_rate"][0] == (1, 0.5)
    (reason,) = EventAccumulator("run").Reload().Tensors("stopping/reason/text_summary")
    assert b"patience" in reason.tensor_proto.string_val[0]


def test_fit_logs_each_epoch_with_custom_layout_and_hparams():
    point_counts = []
    count_points = create_event_handler(
        Events.EPOCH_COMPLETED, lambda: point_counts.append(len(read_curves("run")["accuracy/train"]))
    )
    result = quick_fit(run_dir="run", handlers=[count_points], tags={"note": "<b>mine</b>"})
    assert point_counts == [1, 2, 3, 4]
    assert read_curves("run")["final/test_loss"] == [
        (step, pytest.approx(result.test["loss"])) for step in (0, 4)
    ]
    events = EventAccumulator("run").Reload()
    layout = events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    assert all(tag in layout for tag in (b"loss/train", b"^loss/validation$", b"^Best/val_accuracy$"))
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["lr"].number_value, hparams["note"].string_value) == (0.03, "<b>mine</b>")


def test_plain_loop_that_ends_by_itself_logs_the_epoch_and_score_of_its_final_validation():
    model = torch.nn.Linear(1, 1)
    optimizer, scores = torch.optim.SGD(model.parameters(), 0.1), iter([0.5, 0.25])
    stopper = EarlyStopping(5).watch(model, optimizer, epoch_length=1)
    TensorBoardCurves("run").attach(stopper)
    for epoch in (1, 2, 3):
        optimizer.step()
        if epoch == 2:
            stopper(lambda: {"loss": next(scores)})
    stopper.restore_best()
    logged = read_curves("run")
    assert (logged["Best/weights_epoch"][-1][1], logged["Best/val_loss"][-1][1]) == (3, 0.25)
