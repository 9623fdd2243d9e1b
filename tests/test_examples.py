"""Example scripts, doctests and the code blocks in the docs."""

import doctest
import importlib
import re
import runpy
import shlex
import string
from pathlib import Path

import pytest
import torch

from ignite_es import evaluate
from ignite_es.cli.main import main
from tests.helpers import ROOT, load, run_python

EXAMPLES = ROOT / "scripts/examples"
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]
DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("ignite_es/**/*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("name", ["own_engines", "plain_loop", "fine_tune", "graphs", "gan"])
def test_example_is_repeatable(name, capsys):
    if name == "graphs":
        pytest.importorskip("torch_geometric")
    best_lines = []
    for _ in range(2):
        runpy.run_path(f"{EXAMPLES}/{name}.py", run_name="__main__")
        best_lines.append(re.search("^Best.*", capsys.readouterr().out, re.MULTILINE)[0])
    assert best_lines[0] == best_lines[1] and load(next(Path().rglob("best.pt")))


def test_folds_example_predicts_the_mean_of_five_models():
    example = runpy.run_path(f"{EXAMPLES}/folds.py", run_name="__main__")
    inputs = torch.tensor(example["x_test"].to_numpy()).float()
    expected = sum(result.model(inputs).sigmoid()[:, 0] for result in example["folds"].results) / 5
    torch.testing.assert_close(example["probabilities"], expected.detach())
    assert ((expected > 0.5).numpy() == example["y_test"]).mean() > 0.9


@pytest.mark.parametrize(("second_lr", "is_improved"), [(0.003, True), (3.0, False)])
def test_second_stage_example_is_never_worse(second_lr, is_improved):
    first, second = runpy.run_path(f"{EXAMPLES}/two_stages.py")["main"](second_lr)
    assert second.history[0]["score"] == first.best_score >= second.best_score
    assert (second.best_epoch > 0) == is_improved


def test_generation_example_reports_the_exact_match_of_each_split():
    example = runpy.run_path(f"{EXAMPLES}/generation.py", run_name="__main__")
    torch.manual_seed(0)
    task, result = example["create_task"](), example["result"]
    for data, metrics in ((task.val, result.val), (task.test, result.test)):
        expected = (result.model.generate(data["source"]) == data["source"].flip(1)).all(1).float().mean()
        assert metrics["exact_match"] == pytest.approx(expected.item()) and expected > 0.5
    assert result.best_score == result.val["exact_match"]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def save_tiny_model(model_type, model_class, **config):
    """Save a small model and a character-level tokenizer in pretrained format. Return the directory."""
    import transformers
    from tokenizers import Tokenizer
    from tokenizers.models import BPE

    vocabulary = {token: index for index, token in enumerate(["<pad>", "?", *string.ascii_lowercase])}
    tokenizer = Tokenizer(BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(
        "tiny"
    )
    sizes = {"vocab_size": 28, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model_class.from_config(transformers.AutoConfig.for_model(model_type, **sizes, **config)).save_pretrained(
        "tiny"
    )
    return "tiny"


def test_text_classifier_example_fine_tunes(transformers):
    name = save_tiny_model("bert", transformers.AutoModel, intermediate_size=16)
    example = runpy.run_path(f"{EXAMPLES}/text_classifier.py")
    result = example["main"](name)
    task = example["task"](result.model, transformers.AutoTokenizer.from_pretrained(name))
    task.eval_batch_size = 120
    assert evaluate(task, "val", seed=0)["loss"] == pytest.approx(result.best_score) and result.best_check > 1


def test_lora_adapter_loads_into_peft(transformers):
    name, example = (
        save_tiny_model("gpt2", transformers.AutoModelForCausalLM),
        runpy.run_path(f"{EXAMPLES}/lora.py"),
    )
    result, task = example["main"](name), example["task"](name)
    assert all("lora" in key for key in load(result.best_path)) and result.best_check > 1
    task.model.load_adapter(result.run_dir / "adapter", "default")
    assert evaluate(task, "val", seed=0)["loss"] == pytest.approx(result.best_score)


def test_device_benchmark_runs_without_gpu():
    pytest.importorskip("lightning")
    output = run_python(ROOT / "scripts/benchmarks/on_device.py", "lstm", "--fraction", 0).stdout
    assert "| lstm |" in output and "fit against Lightning" in output


def test_best_weights_load_without_this_package():
    runpy.run_path(f"{EXAMPLES}/fine_tune.py", run_name="__main__")
    code = "import sys, torch; sys.modules['ignite_es'] = None\n"
    code += "print(*torch.load(sys.argv[1], weights_only=True))"
    assert "2.weight" in run_python("-c", code, next(Path().rglob("best.pt"))).stdout.split()


def test_graph_example_trains_on_citeseer(real_data, capsys):
    pytest.importorskip("torch_geometric")
    assert main(["train", f"{EXAMPLES}/graphs.py:citeseer", "--max-epochs", "8", "--no-curves"]) == 0
    assert float(re.search(r"Test: .*accuracy (\S+)", capsys.readouterr().out)[1]) > 0.55


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_docstring_examples_pass(name):
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted and not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_code_blocks_run(page):
    """Run a page's code blocks in order, in a shared namespace, with new engines for each block.

    The README and the tutorial get no predefined names. The tutorial's shell commands also run.
    """
    namespace, text = {}, page.read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    for library in set(re.findall("lightning|monai|optuna|transformers", "".join(blocks))):
        pytest.importorskip(library)
    for block in blocks:
        if page.stem not in ("README", "tutorial"):
            namespace |= runpy.run_path(f"{ROOT}/tests/docs_names.py")
        exec(compile(block, page.name, "exec"), namespace)
    commands = re.findall("^ignite-es (.*)", text, re.MULTILINE) if page.stem == "tutorial" else []
    assert blocks and not any(main(shlex.split(command)) for command in commands)
