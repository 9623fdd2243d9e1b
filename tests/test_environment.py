"""Environment setup in `scripts/run`, with shell script stubs for Python, pip and uv."""

import configparser
import shutil
import subprocess
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.helpers import ROOT

REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()
SYSTEM_TOOLS = [
    "bash",
    "cat",
    "cksum",
    "cp",
    "dirname",
    "flock",
    "mkdir",
    "mktemp",
    "grep",
    "readlink",
    "rm",
    "sleep",
    "tail",
    "touch",
]
FAKE_PYTHON = """#!/usr/bin/env bash
case "$1 $2" in
  "-I -c") [[ $4 == {version} ]] ;;
  "-m venv") mkdir -p "${{!#}}/bin" && cp "$0" "${{!#}}/bin/python" && cp "$0" "${{!#}}/bin/ignite-es" ;;
  "-m ensurepip") cp "$0" "$(dirname "$0")/pip" ;;
  "-m pip") sleep 0.1; echo "${{*:3}}" >> "$HOME/installs"; echo "pip's output"; [[ ! -e $HOME/offline ]] ;;
  *) echo "Python {version} in $PWD: $*" ;;
esac
"""


def write_executable(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)


def install_python(path, version=REQUIRED_VERSION):
    write_executable(path, FAKE_PYTHON.format(version=version))


@pytest.fixture(autouse=True)
def checkout():
    """A checkout with a space in its path, on a machine whose `python3` is too new."""
    shutil.copytree(ROOT / "scripts", "my checkout/scripts")
    for name in (".python-version", "constraints.txt", "setup.cfg"):
        shutil.copy(ROOT / name, "my checkout")
    install_python("bin/python3", "3.99")
    for name in filter(shutil.which, SYSTEM_TOOLS):
        Path("bin", name).symlink_to(shutil.which(name))


def start_script(checkout_path="my checkout", script_name="run"):
    environment = {"PATH": str(Path("bin").resolve()), "HOME": str(Path.cwd())}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(
        [f"{checkout_path}/scripts/{script_name}", "cora"], env=environment, text=True, **pipes
    )


def run_script(checkout_path="my checkout"):
    """Return the exit status and the lines of output."""
    process = start_script(checkout_path)
    lines = process.communicate(timeout=60)[0].splitlines()
    return process.returncode, lines


def assert_trains(checkout_path="my checkout"):
    status, lines = run_script(checkout_path)
    assert (status, lines[-1]) == (0, f"Python {REQUIRED_VERSION} in {Path.cwd()}: train cora")


def read_installs():
    return Path("installs").read_text().splitlines()


@pytest.mark.parametrize("name", [f"python{REQUIRED_VERSION}", "python3", "python"])
def test_installed_python_is_used_and_dependencies_are_installed_once(name):
    install_python(f"bin/{name}")
    assert_trains(), assert_trains()
    (install_command,) = read_installs()
    assert install_command.startswith("install --constraint constraints.txt --editable .[reference]")


def test_uv_provides_missing_python():
    install_python("managed/python")
    write_executable("bin/uv", '#!/usr/bin/env bash\n"$HOME/managed/python" -m venv "${!#}"')
    assert_trains()


def test_missing_python_error_names_required_version():
    status, lines = run_script()
    assert (status, len(lines)) == (1, 2) and f"Install it as python{REQUIRED_VERSION}" in lines[-1]


@pytest.mark.parametrize("cause", ["other Python", "missing interpreter", "failed install", "moved checkout"])
def test_unusable_venv_is_rebuilt(cause):
    install_python(f"bin/python{REQUIRED_VERSION}")
    checkout_path = Path("my checkout")
    if cause == "failed install":
        Path("offline").touch()
        status, lines = run_script()
        assert (status, lines[-2]) == (1, "pip's output") and "could not install" in lines[-1]
        Path("offline").unlink()
    else:
        assert_trains()
    if cause == "other Python":
        install_python("my checkout/.venv/bin/python", "3.99")
    elif cause == "missing interpreter":
        Path("my checkout/.venv/bin/python").unlink()
    elif cause == "moved checkout":
        checkout_path = checkout_path.rename("moved")
    (checkout_path / ".venv/old package").touch()
    assert_trains(checkout_path)
    assert len(read_installs()) == 2 and not (checkout_path / ".venv/old package").exists()


def test_failed_extras_install_preserves_venv():
    install_python(f"bin/python{REQUIRED_VERSION}")
    assert_trains()
    Path("offline").touch()
    with start_script(script_name="test") as process:
        assert "could not install" in process.communicate(timeout=60)[0]
    assert_trains()


def test_user_venv_with_required_python_is_preserved():
    for name in ("python", "ignite-es"):
        install_python(f"my checkout/.venv/bin/{name}")
    Path("my checkout/.venv/user package").touch()
    assert_trains()
    assert Path("my checkout/.venv/user package").exists()


def test_script_runs_through_symlink():
    install_python(f"bin/python{REQUIRED_VERSION}")
    Path("links/scripts").mkdir(parents=True)
    Path("links/scripts/run").symlink_to(Path("my checkout/scripts/run").resolve())
    assert_trains("links")


def test_new_constraints_are_installed_into_existing_venv():
    install_python(f"bin/python{REQUIRED_VERSION}")
    assert_trains()
    Path("my checkout/.venv/user package").touch()
    Path("my checkout/constraints.txt").write_text("torch==3")
    assert_trains()
    assert len(read_installs()) == 2 and Path("my checkout/.venv/user package").exists()


@pytest.mark.skipif(not shutil.which("flock"), reason="needs flock")
def test_concurrent_scripts_install_once():
    install_python(f"bin/python{REQUIRED_VERSION}")
    with start_script() as other_process:
        assert_trains()
        other_process.communicate(timeout=60)
    assert (other_process.returncode, len(read_installs())) == (0, 1)


def test_constraints_pin_every_requirement_of_setup_cfg():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = "\n".join([setup["options"]["install_requires"], *setup["options.extras_require"].values()])
    constraints = (ROOT / "constraints.txt").read_text()
    pins = dict(line.split()[0].split("==") for line in constraints.splitlines() if not line.startswith("#"))
    for requirement in map(Requirement, filter(None, lines.splitlines())):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
    assert "://" not in constraints and REQUIRED_VERSION in SpecifierSet(setup["options"]["python_requires"])
