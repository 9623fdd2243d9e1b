"""Control characters in a name are shown as text."""

import json
from pathlib import Path

import pytest
from ignite.metrics import Accuracy

from ignite_es import EarlyStopping, UsageError, fit
from ignite_es.cli.main import main
from tests.helpers import small_task

NAME = "val_x\x1b]0;title\x07\x9b2J\u202e"


def assert_printable(text):
    assert r"\x1b" in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("flags", [["--mode", "min", "--plot", "stops.png"], ["--monitor", "other"], []])
def test_replay(flags, capsys, recwarn):
    Path(f"{NAME}.json").write_text(json.dumps({NAME: [3, 1, 2]}))
    main(["replay", f"{NAME}.json", f"{NAME}.json", *flags])
    assert_printable("".join([*capsys.readouterr(), *(str(warning.message) for warning in recwarn)]))


def test_fit_and_list(capsys, recwarn):
    stopper = EarlyStopping(monitor=NAME, mode="max", verbose=True)
    result = fit(small_task(metrics={NAME: Accuracy()}), stopper, max_epochs=2, run_dir=f"runs/{NAME}")
    main(["list"])
    assert_printable("".join([*capsys.readouterr(), repr(result), *(str(item.message) for item in recwarn)]))


def test_error_message():
    with pytest.raises(UsageError) as error:
        EarlyStopping(monitor="loss")({NAME: 1.0})
    assert_printable(str(error.value))
