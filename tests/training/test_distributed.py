import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ignite_es.cli.main import main
from tests.helpers import run_python
from tests.training import two_ranks

LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""}


def test_scenarios_pass_in_user_created_process_group():
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "env": os.environ | LOOPBACK_ENVIRONMENT,
    }
    processes = [
        subprocess.Popen([sys.executable, two_ranks.__file__, rank], text=True, **options) for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(outputs)
    assert [output.count("passed") for output in outputs] == [len(two_ranks.SCENARIOS)] * 2


def torchrun(*arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    return run_python(*launch.split(), *arguments, env=os.environ | LOOPBACK_ENVIRONMENT | environment)


def test_repeated_fits_under_torchrun_with_slurm_variables():
    Path("script.py").write_text("""
import os
from tests.helpers import quick_fit
scores = [quick_fit(max_epochs=2).best_score for _ in range(3)]
assert len(set(scores)) == 1 and os.environ["LOCAL_RANK"] == os.environ["RANK"]
""")
    torchrun("script.py", SLURM_JOB_ID="1", SLURM_LOCALID="0", SLURM_PROCID="0", SLURM_NTASKS="1")
    assert len(list(Path("runs").glob("*/*/result.json"))) == 3


def test_cli_trains_under_torchrun(capsys):
    process = torchrun("-m", "ignite_es", "train", "--max-epochs", 3)
    (run_dir,) = Path("runs/digits").iterdir()
    assert process.stdout.count("Stopped at epoch 3") == 1
    assert json.loads((run_dir / "settings.json").read_text())["processes"] == 2
    main(["evaluate", str(run_dir), "--json"])
    result, scores = json.loads((run_dir / "result.json").read_text()), json.loads(capsys.readouterr().out)
    assert scores["validation"]["loss"] == pytest.approx(result["best_score"], rel=1e-5)
    assert scores["test"] == pytest.approx(result["test"], rel=1e-5)
