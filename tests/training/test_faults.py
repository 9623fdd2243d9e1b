import errno
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.api_pb2 import STATUS_FAILURE, STATUS_SUCCESS
from tensorboard.plugins.hparams.metadata import parse_session_end_info_plugin_data

from ignite_es import EarlyStopping, UsageError
from ignite_es.utils import atomic_io
from tests.helpers import (
    NAN,
    ROOT,
    assert_same,
    assert_same_run,
    create_event_handler,
    load,
    override_validation_loss,
    quick_fit,
    raise_error,
    run_python,
    small_task,
)


def create_step_handlers(step, action):
    return [create_event_handler(Events.ITERATION_COMPLETED(once=step), action)]


def read_stop_reason():
    return json.loads(Path("run/result.json").read_text())["reason"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_is_forwarded_to_previous_handler_after_save(signal_number, received_signals):
    result = quick_fit(
        run_dir="run", handlers=create_step_handlers(17, lambda: signal.raise_signal(signal_number))
    )
    assert (result.reason, result.stopped_epoch, read_stop_reason()) == ("interrupted", 3, "interrupted")
    assert received_signals == [signal_number]


def test_sigint_raises_after_best_weights_are_restored():
    task = small_task()
    with pytest.raises(KeyboardInterrupt):
        quick_fit(
            task, run_dir="run", handlers=create_step_handlers(17, lambda: signal.raise_signal(signal.SIGINT))
        )
    assert (read_stop_reason(), task.model.training) == ("interrupted", False)
    assert_same(task.model.state_dict(), load("run/best.pt"))


def test_sigterm_terminates_process_and_run_resumes():
    code = """
import signal
from tests.helpers import *
send = create_event_handler(Events.ITERATION_COMPLETED(once=17), lambda: signal.raise_signal(signal.SIGTERM))
quick_fit(run_dir="run", handlers=[send], verbose=True)
print("continued")
"""
    process = run_python("-c", code, check=False)
    assert (
        process.returncode == -signal.SIGTERM
        and "interrupted" in process.stdout
        and "continued" not in process.stdout
    )
    assert load("run/last.pt")["ranks"][0]["epochs"]["steps"] == 17
    assert_same_run(quick_fit(run_dir="run", resume=True), quick_fit())


def test_ignored_signal_stays_ignored(received_signals):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert (
        quick_fit(handlers=create_step_handlers(17, lambda: signal.raise_signal(signal.SIGINT))).reason
        == "max_epochs"
    )


def test_second_sigint_raises_immediately():
    def raise_sigint_twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The handler continued after the second SIGINT.")

    with pytest.raises(KeyboardInterrupt):
        quick_fit(run_dir="run", handlers=create_step_handlers(17, raise_sigint_twice))
    assert_same_run(quick_fit(run_dir="run", resume=True), quick_fit())


def test_signal_after_training_is_raised_after_result_is_written():
    with pytest.raises(KeyboardInterrupt):
        quick_fit(
            run_dir="run",
            handlers=[create_event_handler(Events.COMPLETED, lambda: signal.raise_signal(signal.SIGINT))],
        )
    assert read_stop_reason() == "max_epochs"


@pytest.mark.parametrize("step", [2, 17])
def test_step_error_is_recorded_and_run_resumes(step):
    with pytest.raises(RuntimeError, match="on purpose"):
        quick_fit(run_dir="run", handlers=create_step_handlers(step, raise_error))
    assert (read_stop_reason(), Path("run/best.pt").exists()) == ("error", step > 7)
    assert_same_run(quick_fit(run_dir="run", resume=True), quick_fit())


@pytest.mark.parametrize("is_large", [True, False])
def test_full_disk_raises_and_run_resumes(is_large, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr("ignite_es.training.run.checkpoint.LARGE_STATE_BYTES", 0 if is_large else 2**30)
    fill_disk = create_step_handlers(10, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1])))
    try:
        with pytest.raises(OSError, match=r"Cannot write .*last\.pt: File too large"):
            quick_fit(run_dir="run", handlers=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load("run/best.pt") and not list(Path("run").glob(f".*{atomic_io.TEMPORARY_SUFFIX}"))
    assert_same_run(quick_fit(run_dir="run", resume=True), quick_fit())


class MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_text("some text"), "damaged"),
        (lambda path: torch.save(MkdirOnUnpickle(), path), "nothing in it was run"),
        (lambda path: torch.save({"epoch": 3}, path), "not written by ignite_es"),
        (lambda path: torch.save({"format_version": 9}, path), "has format 9"),
        (lambda path: path.unlink(), "is gone"),
        (lambda path: path.with_name("history.csv").write_text("check\n1\n"), "1 of the run's 4 checks"),
        (lambda path: path.with_name("settings.json").unlink(), "already holds another run"),
    ],
)
def test_corrupt_or_foreign_checkpoint_is_rejected(corrupt, message):
    best_bytes = quick_fit(run_dir="run").best_path.read_bytes()
    corrupt(Path("run/last.pt"))
    with pytest.raises(UsageError, match=message):
        quick_fit(run_dir="run", resume=True)
    assert not Path("ran").exists() and Path("run/best.pt").read_bytes() == best_bytes


def test_run_directory_lock_is_exclusive_and_released_on_kill():
    code = """
import os
from tests.helpers import *
def wait():
    if os.fork():  # Like a DataLoader worker, the child outlives a killed parent.
        print("waiting", flush=True)
    os.read(0, 1), os._exit(0)
quick_fit(run_dir="run", handlers=[create_event_handler(Events.ITERATION_COMPLETED(once=10), wait)])
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other_process:
        assert other_process.stdout.readline() == b"waiting\n"
        with pytest.raises(UsageError, match="Another run is writing"):
            quick_fit(run_dir="run", resume=True)
        other_process.kill()
        other_process.wait()
        Path("run/.last.pt.partial").write_text("half")
        assert_same_run(quick_fit(run_dir="run", resume=True), quick_fit())
    assert not Path("run/.last.pt.partial").exists()


def test_short_soak_run_loses_no_state():
    assert "12 kills, nothing lost" in run_python(ROOT / "scripts/soak.py", "--kills", 12).stdout


def read_run_files():
    return {path.name: path.read_bytes() for path in Path("run").iterdir()}


@pytest.mark.parametrize(
    "handlers",
    [create_step_handlers(3, raise_error), [override_validation_loss([NAN])]],
    ids=["error", "no best"],
)
def test_overwrite_is_deferred_until_new_run_has_best(handlers):
    quick_fit(run_dir="run", refit=True)
    before = read_run_files()
    with suppress(RuntimeError):
        quick_fit(
            run_dir="run", seed=1, stopping=EarlyStopping(overwrite=True), refit=True, handlers=handlers
        )
    assert read_run_files() == before


def test_overwrite_preserves_warmup_checks():
    quick_fit(run_dir="run", refit=True)
    options = {"seed": 1, "refit": True}
    result = quick_fit(run_dir="run", stopping=EarlyStopping(warmup=2, overwrite=True), **options)
    assert_same_run(result, quick_fit(stopping=EarlyStopping(warmup=2), **options))


def test_resume_failing_at_start_leaves_files_unchanged():
    quick_fit(run_dir="run")
    before = read_run_files()
    with pytest.raises(RuntimeError, match="on purpose"):
        quick_fit(run_dir="run", resume=True, handlers=[create_event_handler(Events.STARTED, raise_error)])
    assert read_run_files() == before


def test_resume_does_not_replace_foreign_best_file():
    quick_fit(run_dir="run")
    torch.save({"other": torch.ones(1)}, "other.pt")
    with pytest.raises(UsageError, match="another run's weights"):
        quick_fit(run_dir="run", resume=True, stopping=EarlyStopping(None, path="other.pt"))
    Path("run/last.pt").unlink(), Path("run/history.csv").unlink()
    before = read_run_files()
    with pytest.raises(UsageError, match="is gone"):
        quick_fit(run_dir="run", resume=True)
    assert read_run_files() == before and list(load("other.pt")) == ["other"]


@pytest.mark.parametrize("names", [[".history.csv.partial"], ["history.csv", ".settings.json.partial"]])
def test_partial_initial_writes_do_not_block_resume(names):
    Path("run").mkdir()
    for name in names:
        Path("run", name).touch()
    assert_same_run(quick_fit(run_dir="run", resume=True), quick_fit())


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_file_system_without_locks_or_directory_fsync_warns(error_number, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    def flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr("fcntl.flock", flock)
    # A copy of a live run's directory is what another node finds after a kill.
    copy_run = create_event_handler(Events.STARTED, lambda: shutil.copytree("run", "killed"))
    with pytest.warns(UserWarning, match="cannot be locked"):
        expected = quick_fit(run_dir="run", handlers=[copy_run])
        assert_same(quick_fit(run_dir="killed", resume=True).history, expected.history)


def test_hparams_records_failure_status():
    def read_session_status(run_dir):
        events = EventAccumulator(run_dir).Reload().PluginTagToContent("hparams")
        return parse_session_end_info_plugin_data(events["_hparams_/session_end_info"]).status

    quick_fit(run_dir="fine")
    with pytest.raises(RuntimeError):
        quick_fit(run_dir="run", handlers=create_step_handlers(9, raise_error))
    assert (read_session_status("fine"), read_session_status("run")) == (STATUS_SUCCESS, STATUS_FAILURE)
