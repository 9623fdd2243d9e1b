"""A run deletes and replaces only the files that it wrote."""

import itertools
import shutil
from fractions import Fraction
from functools import partial
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from ignite_es import EarlyStopping, TensorBoardCurves, UsageError
from ignite_es.analysis.plot import plot
from ignite_es.cli.main import main
from ignite_es.training.run.formats import read_record
from ignite_es.training.run.inventory import find_shard_directories
from ignite_es.utils.atomic_io import OwnedFiles
from tests.formats import credentials
from tests.helpers import (
    ROOT,
    CheckIndexModel,
    assert_same,
    assert_same_run,
    create_engines,
    create_event_handler,
    get_check_index,
    load,
    quick_fit,
    raise_error,
    small_task,
)

USER_FILE_NAMES = [
    "events.out.tfevents.1.host.2.0",
    "notes.txt",
    ".dataset.tar.partial",
    ".last.pt.backup.partial",
    ".lock.notes",
    "initial.pt",
    "refit.pt",
    "shards-train/000.tar",
    "shards-20270107/000.tar",
]


def read_files(directory="run"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_user_files(directory="run"):
    """Return the contents of the new files."""
    earlier_paths = read_files(directory).keys()
    for name in USER_FILE_NAMES:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(name)
    with SummaryWriter(directory) as writer:
        writer.add_scalar("custom", 1.0)
    stopper = EarlyStopping().watch(CheckIndexModel())
    TensorBoardCurves(directory).attach(stopper)
    stopper(1.0)
    return {path: data for path, data in read_files(directory).items() if path not in earlier_paths}


def count_event_files():
    return len(list(Path("run").rglob("events.*")))


def start_and_fail():
    with pytest.raises(RuntimeError, match="on purpose"):
        quick_fit(run_dir="run", handlers=[create_event_handler(Events.ITERATION_COMPLETED, raise_error)])


@pytest.mark.parametrize(
    ("first_run", "options"),
    [
        (lambda: None, {}),
        (start_and_fail, {}),
        (partial(quick_fit, run_dir="run", max_epochs=2, curves=True), {"resume": True}),
        (partial(quick_fit, run_dir="run", seed=1, curves=True), {"stopping": EarlyStopping(overwrite=True)}),
    ],
    ids=["new", "after a failed start", "resume", "overwrite"],
)
def test_user_files_in_run_directory_are_preserved(first_run, options):
    first_run()
    user_files = write_user_files()
    quick_fit(run_dir="run", **options)
    assert user_files.items() <= read_files().items()
    owned_names = {path.name.partition(".out.")[0] for path in read_files().keys() - user_files.keys()}
    assert owned_names == {
        ".lock",
        "best.pt",
        "last.pt",
        "history.csv",
        "settings.json",
        "result.json",
        "events",
    }
    assert count_event_files() == 4


def test_legacy_run_resume_replaces_only_owned_events_and_figure():
    shutil.copytree(ROOT / "tests/formats/run-2-credentials", "run")
    user_files, old_figure = write_user_files(), Path("run/curves.png").read_bytes()
    credentials.train("run", 3, resume=True, same_task=True)
    assert user_files.items() <= read_files().items() and count_event_files() == 4
    assert Path("run/curves.png").read_bytes() != old_figure


def test_owned_event_files_restored_from_backup_are_replaced():
    for max_epochs in (1, 2, 3):
        quick_fit(run_dir="run", resume=True, max_epochs=max_epochs)
        assert count_event_files() == 1
        shutil.copytree("run", "backup", dirs_exist_ok=True)
        shutil.copytree("backup", "run", dirs_exist_ok=True)


def test_event_file_from_another_run_is_preserved():
    quick_fit(run_dir="other"), quick_fit(run_dir="run")
    copied_path = shutil.copy(next(Path("other").glob("events.*")), "run")
    quick_fit(run_dir="run", resume=True)
    assert Path(copied_path).exists() and count_event_files() == 2


@pytest.mark.parametrize(
    "save_figure", [lambda path: Figure().savefig(path, dpi=150), partial(plot, ["run"])]
)
@pytest.mark.parametrize("is_legacy", [False, True])
def test_user_figure_named_curves_is_preserved(save_figure, is_legacy):
    if is_legacy:
        shutil.copytree(ROOT / "tests/formats/run-2-credentials", "run")
    else:
        credentials.train("run", 2)
    save_figure("run/curves.png")
    expected = Path("run/curves.png").read_bytes()
    with pytest.warns(UserWarning, match="curves are not drawn"):
        credentials.train("run", 3, resume=True, same_task=True)
    assert Path("run/curves.png").read_bytes() == expected


@pytest.mark.parametrize("options", [{}, {"stopping": EarlyStopping(overwrite=True)}, {"resume": True}])
@pytest.mark.parametrize("name", ["settings.json", "history.csv", "result.json", "last.pt", "refit.pt"])
def test_user_file_with_reserved_name_raises_before_training(name, options):
    Path("run").mkdir()
    Path("run", name).write_text('{"format_version": 1}')
    with pytest.raises(UsageError, match=name):
        quick_fit(
            run_dir="run", refit=True, handlers=[create_event_handler(Events.STARTED, raise_error)], **options
        )
    assert read_files() == {Path("run", name): b'{"format_version": 1}', Path("run/.lock"): b""}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"resume": True}) for name in ("result.json", "refit.pt")),
        *(
            (name, {"stopping": EarlyStopping(None, overwrite=True)})
            for name in ("result.json", "refit.pt", "initial.pt", "last.pt", "history.csv", "settings.json")
        ),
    ],
)
def test_user_file_replacing_run_file_is_renamed(name, options):
    expected = quick_fit(run_dir="run", refit=True)
    torch.save({"user": torch.ones(1)}, Path("run", name))
    with pytest.warns(UserWarning, match="displaced"):
        result = quick_fit(run_dir="run", refit=True, **options)
    assert list(load(Path("run", name.replace(".", "_displaced.")))) == ["user"]
    assert_same([result.refit.test, result.history], [expected.refit.test, expected.history])


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_text("")])
@pytest.mark.parametrize("name", ["settings.json", "result.json", "history.csv"])
def test_corrupt_run_can_be_overwritten(name, corrupt, recwarn):
    quick_fit(run_dir="run", seed=1)
    corrupt(Path("run", name))
    result = quick_fit(run_dir="run", stopping=EarlyStopping(None, overwrite=True))
    assert_same(result.history, quick_fit().history)
    assert list(Path("run").glob("*displaced*")) == []


@pytest.mark.parametrize(
    "names", [["refit.pt"], ["result.json", "curves.png"], ["refit.pt", "settings.json"]]
)
@pytest.mark.parametrize("resume", [False, True])
def test_remaining_files_of_finished_run_are_not_replaced(names, resume):
    quick_fit(run_dir="finished", refit=True, curves="curves.png" in names)
    Path("run").mkdir()
    for name in (*names, ".lock"):
        shutil.copy(Path("finished", name), "run")
    expected = read_files()
    with pytest.raises(UsageError, match=r"already holds another run|is gone"):
        quick_fit(run_dir="run", refit=True, resume=resume)
    assert read_files() == expected


class WithExtraState(torch.nn.Linear):
    def get_extra_state(self):
        return Fraction(1, 3)

    def set_extra_state(self, state):
        pass


@pytest.mark.filterwarnings("ignore:To resume this run")
def test_checkpoints_requiring_safe_globals_are_recognized_as_owned():
    for _ in range(2):
        quick_fit(small_task(WithExtraState(6, 3)), run_dir="run", stopping=EarlyStopping(overwrite=True))
    assert list(Path("run").glob("*displaced*")) == []


@pytest.mark.parametrize("deletion_count", range(1, 5))
def test_overwrite_failing_between_deletions_can_be_retried(deletion_count):
    def remove_or_fail(owned_files, path, remove=OwnedFiles.remove):
        remove(owned_files, path)
        return next(deletion_numbers) == deletion_count and raise_error()

    deletion_numbers = itertools.count(1)
    quick_fit(run_dir="run")
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(RuntimeError, match="on purpose"):
        monkeypatch.setattr(OwnedFiles, "remove", remove_or_fail)
        quick_fit(run_dir="run", stopping=EarlyStopping(None, overwrite=True))
    result = quick_fit(run_dir="run", stopping=EarlyStopping(None, overwrite=True), resume=True)
    assert_same_run(result, quick_fit())


@pytest.mark.parametrize(
    "first_run",
    [start_and_fail, lambda: quick_fit(run_dir="run", stopping=EarlyStopping(warmup=2), max_epochs=2)],
)
@pytest.mark.filterwarnings("ignore:There is no best")
def test_foreign_best_weights_are_renamed_when_run_has_no_best(first_run):
    first_run()
    warmup = read_record(Path("run"), "settings.json")["warmup"]
    other_path = quick_fit(seed=1).best_path
    shutil.copy(other_path, "run")
    with pytest.warns(UserWarning, match="best_displaced.pt"):
        quick_fit(run_dir="run", stopping=EarlyStopping(5 if warmup else None, warmup=warmup), resume=True)
    assert Path("run/best_displaced.pt").read_bytes() == other_path.read_bytes()


@pytest.mark.parametrize("average", [False, True])
def test_best_from_final_check_is_recognized_on_resume(average):
    train = partial(quick_fit, run_dir="run", resume=True, eval_every=5, average=average)
    train(max_epochs=2), train(max_epochs=5)
    assert list(Path("run").glob("*displaced*")) == []


def test_resume_renames_user_weights_named_best():
    expected = load(quick_fit(run_dir="run").best_path)
    torch.save({"fine_tuned": torch.ones(1)}, "run/best.pt")
    with pytest.warns(UserWarning, match="best_displaced.pt"):
        quick_fit(run_dir="run", resume=True)
    assert list(load("run/best_displaced.pt")) == ["fine_tuned"]
    assert_same(load("run/best.pt"), expected)


@pytest.mark.parametrize("name", ["best.pt", "last.pt", "history.csv", "result.json", "refit.pt"])
def test_file_written_by_handler_during_run_is_preserved(name):
    write_file = create_event_handler(
        Events.ITERATION_COMPLETED(once=1), lambda: Path("run", name).write_text("from the user")
    )
    with pytest.raises(UsageError, match=f"{name} was written by another run or program"):
        quick_fit(run_dir="run", refit=True, handlers=[write_file])
    assert Path("run", name).read_text() == "from the user"


def test_history_deleted_during_run_is_rewritten():
    stopper = EarlyStopping(None)
    delete = create_event_handler(
        Events.EPOCH_STARTED(once=3), lambda: stopper.best_path and Path("run/history.csv").unlink()
    )
    assert_same_run(quick_fit(run_dir="run", stopping=stopper, handlers=[delete]), quick_fit())


def test_only_generated_checkpoint_directories_count_as_shards():
    for name in ("shards-0123abcd/__0_0.distcp", "shards-backup/__0_0.distcp", *USER_FILE_NAMES):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert find_shard_directories(Path()) == [Path("shards-0123abcd")]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("event", [Events.EPOCH_STARTED(once=3), Events.COMPLETED], ids=["training", "end"])
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: Path(path).rename("moved")], ids=["rm", "mv"])
def test_run_does_not_write_into_replaced_directory(remove, event, overwrite):
    stopper, task, second_run_files = EarlyStopping(None, overwrite=overwrite), small_task(), {}

    def start_second_run():
        assert stopper.best_path  # Reading best_path waits for the background writes.
        remove("run")
        quick_fit(run_dir="run", seed=1, max_epochs=2)
        second_run_files.update(read_files())

    with pytest.raises(UsageError, match="was deleted, moved or taken over"):
        quick_fit(
            task, run_dir="run", stopping=stopper, handlers=[create_event_handler(event, start_second_run)]
        )
    assert read_files() == second_run_files and stopper.best_path is None
    assert_same(task.model.state_dict(), stopper.state_dict()["best"]["weights"])


def test_moved_run_resumes_at_new_path():
    stopper = EarlyStopping(None)
    move = create_event_handler(
        Events.EPOCH_STARTED(once=3), lambda: stopper.best_path and Path("run").rename("moved")
    )
    with pytest.raises(UsageError, match="resume with its new path"):
        quick_fit(run_dir="run", stopping=stopper, handlers=[move])
    assert not Path("run").exists()
    assert_same_run(quick_fit(run_dir="moved", resume=True), quick_fit())
    assert [path.name for path in Path("moved").glob(".*")] == [".lock"]


def replace_directory():
    Path("run").rename("moved")
    model = CheckIndexModel()
    model.set_check_index(7)
    EarlyStopping(path="run/best.pt")(1.0, model)


@pytest.mark.parametrize("overwrite", [False, True])
def test_plain_loop_does_not_replace_file_of_second_run(overwrite):
    stopper, model = EarlyStopping(path="run/best.pt", overwrite=overwrite), CheckIndexModel()
    stopper(2.0, model)
    replace_directory()
    model.set_check_index(2)
    with pytest.raises(UsageError, match="written by another run"):
        stopper(1.0, model)
    model.set_check_index(3)
    stopper.restore_best(model)
    assert (get_check_index("run/best.pt"), model.check_index, stopper.best_path) == (7, 2, None)


def test_engines_do_not_replace_file_of_second_run():
    trainer, evaluator = create_engines([3, 2, 1], model := CheckIndexModel())
    stopper = EarlyStopping().attach(trainer, evaluator, model, checkpoint_dir="run")
    trainer.add_event_handler(Events.EPOCH_STARTED(once=3), lambda: stopper.best_path and replace_directory())
    with pytest.raises(UsageError, match="written by another run"):
        trainer.run([0], max_epochs=3)
    assert (get_check_index("run/best.pt"), get_check_index("moved/best.pt"), model.check_index) == (7, 2, 3)


def test_directory_replaced_during_write_is_unchanged():
    def save_and_replace(weights, file):
        monkeypatch.undo()
        torch.save(weights, file)
        replace_directory()

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch, "save", save_and_replace)
        with pytest.raises(UsageError, match="written by another run"):
            EarlyStopping(path="run/best.pt")(1.0, CheckIndexModel())
    assert (list(read_files()), get_check_index("run/best.pt")) == ([Path("run/best.pt")], 7)


def test_on_disk_weights_of_second_run_are_not_restored():
    stopper, model = EarlyStopping(path="run/best.pt", in_memory=False), CheckIndexModel()
    stopper(2.0, model)
    replace_directory()
    with pytest.raises(FileNotFoundError, match="deleted, moved or replaced"):
        stopper.restore_best(model)
    assert model.check_index == 0


def test_deleted_directory_error_does_not_report_intact_files():
    stopper, model = EarlyStopping(path="run/best.pt"), CheckIndexModel()
    stopper(2.0, model)
    shutil.rmtree("run")
    with pytest.raises(FileNotFoundError, match=r"Its directory was deleted or moved\.$"):
        stopper(1.0, model)


def test_stopper_deletes_only_owned_temporary_files():
    for name in (".best.pt.partial", ".best.pt.0123abcd.partial", ".other.pt.0123abcd.partial"):
        Path(name).touch()
    EarlyStopping(path="best.pt")(1.0, CheckIndexModel())
    assert sorted(path.name for path in Path().iterdir()) == [".other.pt.0123abcd.partial", "best.pt"]


def test_evaluate_rejects_foreign_refit_file(capsys):
    assert main(["train", "--run-dir", "run", "--max-epochs", "1", "--no-curves"]) == 0
    shutil.copy("run/best.pt", "run/refit.pt")
    assert main(["evaluate", "run", "--refit"]) == 1 and "refit=False" in capsys.readouterr().err


COMPARE_ARGUMENTS = ["compare", "digits", "--run-dir", "run", "--seeds", "1", "--max-epochs", "1"]


@pytest.mark.parametrize("name", ["compare.csv", "compare.png"])
def test_compare_replaces_owned_report_and_renames_user_file(name):
    assert main(COMPARE_ARGUMENTS) == 0
    Path("run", name).write_text("from the user")
    with pytest.warns(UserWarning, match="displaced"):
        assert main(COMPARE_ARGUMENTS) == 0
    assert [path.read_text() for path in Path("run").glob("*displaced*")] == ["from the user"]


def test_compare_does_not_replace_user_records():
    Path("run/seed-0").mkdir(parents=True)
    Path("run/seed-0/checks.jsonl").write_text('{"note": 1}')
    assert (main(COMPARE_ARGUMENTS), Path("run/seed-0/checks.jsonl").read_text()) == (1, '{"note": 1}')
