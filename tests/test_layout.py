import re
from graphlib import TopologicalSorter

import pytest

from tests.helpers import ROOT

LAYERS = [
    "cli",
    "analysis",
    "reference",
    "training",
    "integrations",
    "handlers",
    "stopping",
    "weights",
    "utils",
    "rules",
]


def read_layer_source(layer):
    return "".join(path.read_text() for path in (ROOT / "ignite_es" / layer).rglob("*.py"))


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_layer_imports_only_lower_layers(layer):
    imported = set(
        re.findall(r"^\s*(?:from|import) ignite_es\.?(\w*)", read_layer_source(layer), re.MULTILINE)
    )
    assert imported <= {"errors", *LAYERS[LAYERS.index(layer) :]}


@pytest.mark.parametrize("layer", LAYERS[LAYERS.index("stopping") :])
def test_core_does_not_import_ignite(layer):
    assert not re.search(r"^\s*(from|import) ignite\b", read_layer_source(layer), re.MULTILINE)


def test_no_import_cycles():
    imports = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): re.findall(
            r"^\s*from (ignite_es[\w.]+) import", path.read_text(), re.MULTILINE
        )
        for path in (ROOT / "ignite_es").rglob("*.py")
    }
    assert set(TopologicalSorter(imports).static_order()) >= imports.keys()
