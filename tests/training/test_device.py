"""Rerun the `fit` tests on the strict device, in subprocesses because it cannot be unregistered."""

import os

import pytest
from torch.utils import backend_registration

from tests.helpers import ROOT, run_python

EXCLUDED_KEYWORDS = [
    *("manual_loop", "global_state", "default_options"),  # These compute expected values on the CPU.
    *("fast_paths", "option_combinations", "float16", "overflow", "sparse"),  # Unsupported on this device.
]


@pytest.mark.skipif(
    not hasattr(backend_registration, "_DummyBackendModule"),
    reason="This torch has no Python device backends",
)
@pytest.mark.parametrize(
    "module_name",
    ["on_strict_device", "test_cuda_graph", "test_fit", "test_resume", "test_background", "test_step"],
)
def test_suite_passes_on_strict_device(module_name):
    arguments = [
        "-q",
        "--tb=line",
        "-p",
        "tests.strict_device",
        "-p",
        "no:cacheprovider",
        "-k",
        f"not ({' or '.join(EXCLUDED_KEYWORDS)})",
    ]
    environment = os.environ | {"IGNITE_ES_TEST_DEVICE": "strict"}
    process = run_python(
        "-m", "pytest", *arguments, f"tests/training/{module_name}.py", cwd=ROOT, env=environment
    )
    assert " passed" in process.stdout
