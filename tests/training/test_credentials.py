"""Values referenced by a model, function or rule are never stored or printed as plaintext."""

import json
import shutil
import threading
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR, SequentialLR, StepLR
from torch.utils.data import DataLoader, TensorDataset, default_collate

from ignite_es import EarlyStopping, Plateau, Task, TensorBoardCurves, UsageError, fit
from ignite_es.analysis.compare import compare
from ignite_es.analysis.replay import replay
from ignite_es.cli.main import main
from ignite_es.rules import GeneralizationLoss, Patience, Rule
from tests.formats import credentials
from tests.formats.credentials import SECRET, Notify
from tests.helpers import ROOT, assert_same_run, create_samples, load, network, quick_fit, small_task

NUMERIC_SECRET = 4815162342


def find_files_containing(text, directory="run"):
    return [path.name for path in Path(directory).iterdir() if str(text).encode() in path.read_bytes()]


def create_task_with_attribute(value):
    model = network()
    model[0].token = value
    return small_task(model)


def compute_loss(output, target, key):
    return F.cross_entropy(output, target) * bool(key)


class LossModule(nn.Module):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def forward(self, output, target):
        return compute_loss(output, target, self.key)


@dataclass
class Client:
    key: object

    def __call__(self, output, target):
        return compute_loss(output, target, self.key)


def create_task_with_group_entry(key):
    task = small_task()
    task.optimizer.param_groups[0]["endpoint"] = str(key)
    return task


def create_task_with_collate_fn(key):
    return small_task(
        train=DataLoader(
            TensorDataset(*create_samples(100)),
            20,
            collate_fn=lambda samples: key and default_collate(samples),
        )
    )


TASKS = {
    "model attribute": create_task_with_attribute,
    "tuple attribute": lambda key: create_task_with_attribute(("user", key)),
    "long attribute": lambda key: create_task_with_attribute(f"{key}{'x' * 90}"),
    "closure": lambda key: small_task(loss=lambda output, target: compute_loss(output, target, key)),
    "default argument": lambda key: small_task(loss=lambda o, t, key=key: compute_loss(o, t, key)),
    "partial": lambda key: small_task(loss=partial(compute_loss, key=key)),
    "loss module": lambda key: small_task(loss=LossModule(key)),
    "callable metric": lambda key: small_task(metrics={"remote": Client(key)}),
    "prepare_batch": lambda key: small_task(prepare_batch=lambda batch: key and batch),
    "forward": lambda key: small_task(forward=lambda model, inputs: key and model(inputs)),
    "collate_fn": create_task_with_collate_fn,
    "schedule": lambda key: small_task(
        scheduler=lambda optimizer: LambdaLR(optimizer, lambda _: bool(key)), scheduler_every="epoch"
    ),
}


@pytest.mark.parametrize("secrets", [(f"{SECRET}-a", f"{SECRET}-b"), (NUMERIC_SECRET, NUMERIC_SECRET + 1)])
@pytest.mark.parametrize("name", TASKS)
def test_captured_values_are_compared_but_not_stored_or_printed(name, secrets, capsys):
    first_task, second_task = (partial(TASKS[name], secret) for secret in secrets)
    train = partial(quick_fit, run_dir="run", resume=True, verbose=True)
    train(first_task, max_epochs=1)
    assert len(train(first_task, max_epochs=2).history) == 2
    with pytest.raises(UsageError, match="there is a change in") as exc_info:
        train(second_task)
    printed_text = "".join([str(exc_info.value), *capsys.readouterr()])
    assert find_files_containing(secrets[0]) == []
    assert [secret for secret in secrets if str(secret) in printed_text] == []


class Schedule:
    """Schedule with a credential, and with numeric and string state that changes during training."""

    def __init__(self, key):
        self.api_key, self.headers, self.call_count, self.phase = key, {"auth": [key]}, 0, "warmup"

    def __call__(self, epoch):
        self.call_count += 1
        factor = 1 / self.call_count if self.phase == "decay" else 1.0
        if self.call_count == 3:
            self.phase = "decay"
        return factor * bool(self.api_key)


@pytest.mark.parametrize(
    "create_scheduler",
    [
        LambdaLR,
        lambda optimizer, schedule: CyclicLR(optimizer, 0.01, 0.1, 4, scale_fn=schedule),
        lambda optimizer, schedule: SequentialLR(
            optimizer, [LambdaLR(optimizer, schedule), StepLR(optimizer, 1)], [9]
        ),
    ],
)
def test_callable_schedule_saves_state_without_credentials(create_scheduler):
    def create_task(key=SECRET):
        return small_task(
            scheduler=lambda optimizer: create_scheduler(optimizer, Schedule(key)), scheduler_every="epoch"
        )

    quick_fit(create_task, run_dir="run", max_epochs=3)
    assert_same_run(
        quick_fit(create_task, run_dir="run", resume=True, max_epochs=6), quick_fit(create_task, max_epochs=6)
    )
    quick_fit(create_task, run_dir="refit", refit=True)
    assert find_files_containing(SECRET) + find_files_containing(SECRET, "refit") == []
    with pytest.raises(UsageError, match="a change in the strings of scheduler 1"):
        quick_fit(partial(create_task, "other"), run_dir="run", resume=True)


class PhaseSchedule:
    """Schedule whose factor depends only on the string attribute `phase`."""

    def __init__(self):
        self.phase = "warmup"

    def __call__(self, epoch):
        if epoch == 2:
            self.phase = "decay"
        return 0.1 if self.phase == "decay" else 1.0


def create_phase_task(schedule_class=PhaseSchedule):
    return small_task(scheduler=lambda optimizer: LambdaLR(optimizer, schedule_class()))


def test_refit_starts_from_initial_schedule_string_state():
    stateless_task = partial(create_phase_task, lambda: lambda epoch: 0.1 if epoch >= 2 else 1.0)
    actual, expected = (
        quick_fit(task, refit=True).refit.test for task in (create_phase_task, stateless_task)
    )
    assert actual == expected


def test_schedule_string_state_is_restored_for_same_and_new_task():
    torch.manual_seed(0)
    task = create_phase_task()
    for task_to_resume, max_epochs in ((task, 3), (task, 4), (create_phase_task, 6)):
        result = quick_fit(task_to_resume, run_dir="run", resume=True, max_epochs=max_epochs)
    assert [row["lr"] for row in result.history] == pytest.approx([0.03] * 2 + [0.003] * 4)


class CountingScheduler(StepLR):
    def __init__(self, optimizer):
        self.config = {"token": SECRET, "step_count": 0}
        super().__init__(optimizer, 1)

    def step(self):
        self.config["step_count"] += 1
        super().step()


def test_custom_scheduler_saves_state_without_credentials():
    quick_fit(small_task(scheduler=CountingScheduler, scheduler_every="epoch"), run_dir="run", max_epochs=2)
    task = small_task(scheduler=CountingScheduler, scheduler_every="epoch")
    quick_fit(task, run_dir="run", resume=True, max_epochs=3)
    assert (task.scheduler.config, find_files_containing(SECRET)) == ({"token": SECRET, "step_count": 4}, [])


def test_same_task_uses_rotated_credential_and_warns():
    def create_task(key):
        return small_task(scheduler=lambda optimizer: LambdaLR(optimizer, Schedule(key)))

    quick_fit(create_task(SECRET), run_dir="run", max_epochs=1)
    task = create_task(f"rotated {SECRET}")
    with pytest.warns(UserWarning, match="LambdaLR's lr_lambdas.0.* was another string"):
        quick_fit(task, run_dir="run", resume=True, same_task=True)
    assert (task.scheduler.lr_lambdas[0].api_key, find_files_containing(SECRET)) == (f"rotated {SECRET}", [])


@pytest.mark.parametrize("options", [{"anneal_strategy": "linear"}, {"three_phase": True}])
def test_same_task_restores_saved_torch_scheduler_options(options):
    def create_task(**options):
        return small_task(scheduler=lambda optimizer: OneCycleLR(optimizer, 0.1, 28, **options))

    quick_fit(create_task, run_dir="run", max_epochs=2)
    result = quick_fit(partial(create_task, **options), run_dir="run", resume=True, same_task=True)
    assert_same_run(result, quick_fit(create_task))


class ScheduleWithHelper:
    def __init__(self, **attributes):
        self.helper = SimpleNamespace(call_count=0, **attributes)

    def __call__(self, epoch):
        self.helper.call_count += 1
        return 1 / self.helper.call_count


def test_unpicklable_scheduler_state_raises():
    with pytest.raises(TypeError, match="pickle"):
        quick_fit(create_phase_task(partial(ScheduleWithHelper, lock=threading.Lock())))


@pytest.mark.filterwarnings("ignore:To resume this run")
def test_schedule_namespace_saves_state_without_credentials():
    create_task = partial(create_phase_task, partial(ScheduleWithHelper, token=SECRET))
    stateless_task = partial(create_phase_task, lambda: lambda epoch: 1 / (epoch + 1))
    with torch.serialization.safe_globals([SimpleNamespace]):
        quick_fit(create_task, run_dir="run", refit=True, max_epochs=2)
        actual = quick_fit(create_task, run_dir="run", refit=True, resume=True)
    expected = quick_fit(stateless_task, refit=True)
    assert (actual.history, actual.refit.test) == (expected.history, expected.refit.test)
    assert find_files_containing(SECRET) == []


@dataclass
class NamedSchedule:
    kind: object

    def __call__(self, epoch):
        return 1.0


@pytest.mark.parametrize("kinds", [("cosine", "linear"), ("linear", "cosine"), ("auto", 0.3)])
def test_changed_schedule_string_fails_fingerprint_check(kinds):
    first_task, second_task = (create_phase_task(partial(NamedSchedule, kind)) for kind in kinds)
    quick_fit(first_task, run_dir="run", max_epochs=1)
    with pytest.raises(UsageError, match="a change in the strings of scheduler 1"):
        quick_fit(second_task, run_dir="run", resume=True)


@dataclass(slots=True, frozen=True)
class SlottedConfig:
    token: str


@dataclass
class SingletonConfig:
    kind: str

    def __new__(cls, *_):
        if "instance" not in vars(cls):
            cls.instance = super().__new__(cls)
        return cls.instance


@pytest.mark.filterwarnings("ignore:To resume this run")
def test_saving_does_not_mutate_schedule_attributes():
    cyclic = {"name": "parent"}
    cyclic["child"] = {"parent": cyclic}
    attributes = [SlottedConfig(SECRET), SingletonConfig("exponential")]
    quick_fit(create_phase_task(partial(NamedSchedule, attributes)), run_dir="run")
    assert (attributes[0].token, attributes[1].kind, find_files_containing(SECRET)) == (
        SECRET,
        "exponential",
        [],
    )
    assert quick_fit(create_phase_task(partial(NamedSchedule, cyclic)), run_dir=False).stopped_epoch == 4


@dataclass
class ConfigWithDerivedState:
    kind: str

    def __setstate__(self, state):
        self.kind, self.factor = state["kind"], 0.5 if state["kind"] == "exponential" else 1.0


@dataclass
class ScheduleWithDerivedState:
    config: ConfigWithDerivedState

    def __call__(self, epoch):
        return getattr(self.config, "factor", 0.5) ** epoch


@pytest.mark.filterwarnings("ignore:To resume this run")
def test_setstate_receives_original_string_not_digest():
    task = partial(create_phase_task, lambda: ScheduleWithDerivedState(ConfigWithDerivedState("exponential")))
    with torch.serialization.safe_globals([ConfigWithDerivedState]):
        quick_fit(task, run_dir="run", max_epochs=2)
        history = quick_fit(task, run_dir="run", resume=True).history
    assert [row["lr"] for row in history] == pytest.approx([0.03, 0.015, 0.0075, 0.00375])


class ScheduleWithSharedGroup:
    def __init__(self):
        group = SimpleNamespace(name=SECRET, scale=2.0)
        self.config = SimpleNamespace(groups=[group], head=group)

    def __call__(self, epoch):
        self.config.head.scale /= 2
        return self.config.groups[0].scale


@pytest.mark.filterwarnings("ignore:To resume this run")
def test_shared_schedule_references_are_preserved_on_resume_and_refit():
    create_task = partial(create_phase_task, ScheduleWithSharedGroup)
    with torch.serialization.safe_globals([SimpleNamespace]):
        quick_fit(create_task, run_dir="run", refit=True, max_epochs=2)
        actual = quick_fit(create_task, run_dir="run", refit=True, resume=True)
    expected = quick_fit(partial(create_phase_task, lambda: lambda epoch: 0.5**epoch), refit=True)
    assert (actual.history, actual.refit.test) == (expected.history, expected.refit.test)


def test_digest_without_matching_string_raises():
    quick_fit(create_phase_task(partial(NamedSchedule, "auto")), run_dir="run", max_epochs=1)
    with pytest.raises(UsageError, match="Build the scheduler with a string there"):
        quick_fit(create_phase_task(partial(NamedSchedule, 0.3)), run_dir="run", resume=True, same_task=True)


def test_invalid_step_output_is_not_printed():
    with pytest.raises(UsageError, match="got tuple") as exc_info:
        quick_fit(small_task(step=lambda model, batch: (SECRET, 1.0)))
    assert SECRET not in str(exc_info.value)


@pytest.mark.parametrize("field", ["step", "metrics"])
def test_partial_with_invalid_keyword_is_not_printed(field):
    function = partial(compute_loss, kye=SECRET)
    with pytest.raises(UsageError, match="its arguments do not fit") as exc_info:
        quick_fit(small_task(**{field: function if field == "step" else {"remote": function}}))
    assert SECRET not in "".join(traceback.format_exception(exc_info.value))


def test_parameter_group_string_is_not_stored_in_settings():
    quick_fit(partial(create_task_with_group_entry, SECRET), run_dir="run", max_epochs=1)
    assert find_files_containing(SECRET) == ["last.pt"]  # Stored in the optimizer's state_dict.


def test_numeric_hyperparameters_are_stored_as_plaintext():
    quick_fit(
        lambda: small_task(scheduler=lambda optimizer: StepLR(optimizer, 3)), run_dir="run", max_epochs=1
    )
    fingerprint = json.loads(Path("run/settings.json").read_text())["identity"]
    names = ["the betas of parameter group 1", "the eps of parameter group 1", "the step_size of scheduler 1"]
    assert [fingerprint[name] for name in names] == ["(0.9, 0.999)", "1e-08", "3"]


@dataclass
class NotifyWithGeneratedRepr(Rule):
    webhook_url: object

    def is_met(self, progress):
        return False


class Connection:
    def __init__(self, url):
        self.url = url

    def __repr__(self):
        return f"<Connection to {self.url}>"


@pytest.mark.parametrize("rule_class", [Notify, NotifyWithGeneratedRepr])
@pytest.mark.parametrize("wrap", [str, Connection, lambda url: {"url": url}], ids=["text", "object", "dict"])
def test_custom_rule_fields_are_compared_but_not_stored_or_printed(rule_class, wrap):
    def create_stopper(suffix):
        return EarlyStopping(rule=Patience(9) | rule_class(wrap(SECRET + suffix)))

    train = partial(quick_fit, run_dir="run", resume=True)
    train(stopping=create_stopper("a"), max_epochs=1)
    assert len(train(stopping=create_stopper("a"), max_epochs=2).history) == 2
    with pytest.raises(UsageError, match="rule was") as resume_error:
        train(stopping=create_stopper("b"))
    with pytest.raises(UsageError, match="saved with rule") as load_error:
        create_stopper("b").load_state_dict(create_stopper("a").state_dict())
    assert find_files_containing(SECRET) == []
    assert SECRET not in f"{resume_error.value} {load_error.value}"


@dataclass(repr=False)
class NotifyingLoss(GeneralizationLoss):
    webhook_url: str = ""


def test_errors_and_reports_redact_custom_rule_fields():
    rule = NotifyingLoss(5, webhook_url=SECRET)
    with pytest.raises(UsageError, match="needs a positive score") as exc_info:
        EarlyStopping(rule=rule)(-1.0)
    comparison = compare(small_task, [rule], "run", seeds=1, max_epochs=1)
    texts = [
        str(exc_info.value),
        comparison.settings[-1].name,
        replay("run/seed-0", rules=rule).rules[0].rule,
    ]
    assert all(text.startswith("NotifyingLoss(5, webhook_url='digest:") for text in texts)


@pytest.mark.parametrize(
    "invalid_call",
    [
        EarlyStopping,
        lambda value: EarlyStopping(rule=value),
        lambda value: EarlyStopping(monitor=value),
        lambda value: EarlyStopping(mode=value),
        lambda value: EarlyStopping(min_delta=value),
        lambda value: EarlyStopping(plateau=value),
        lambda value: EarlyStopping()({"loss": value}),
        lambda value: Plateau(factor=value),
        lambda value: Patience(1) | value,
        lambda value: TensorBoardCurves("logs").attach(value),
        lambda value: small_task(loss=value),
        lambda value: fit(small_task(), value),
        lambda value: fit(small_task(), max_epochs=value),
        lambda value: Task(model=value, train=None, optimizer=None),
    ],
)
def test_config_passed_as_wrong_argument_is_not_printed(invalid_call):
    with pytest.raises(UsageError, match="got dict") as exc_info:
        invalid_call({"api_key": SECRET})
    assert SECRET not in str(exc_info.value)


@pytest.fixture
def legacy_run():
    """Copy a run with plaintext credentials, and remove its CPU-dependent data digests."""
    run_dir = Path(shutil.copytree(ROOT / "tests/formats/run-2-credentials", "run"))
    assert len(find_files_containing(SECRET)) == 3
    settings = json.loads((run_dir / "settings.json").read_text())
    settings["identity"] = {name: text for name, text in settings["identity"].items() if "data's" not in name}
    (run_dir / "settings.json").write_text(json.dumps(settings))
    return run_dir


@pytest.mark.parametrize("max_epochs", [2, 3], ids=["finished", "continued"])
def test_legacy_run_resumes_and_plaintext_is_removed(legacy_run, max_epochs):
    best_weights = load(legacy_run / "best.pt")
    result = credentials.train(legacy_run, max_epochs, resume=True)
    assert (len(result.history), find_files_containing(SECRET)) == (max_epochs, [])
    assert max_epochs > 2 or torch.equal(load(result.best_path)["0.weight"], best_weights["0.weight"])
    assert len(credentials.train(legacy_run, 4, resume=True).history) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": partial(credentials.create_task, "rotated")}, "a change in the model's hub_token"),
        (
            {"stopping": credentials.create_stopper("rotated")},
            r"rule was .*Notify\('digest:\w+', retry_count=3",
        ),
    ],
)
def test_resume_error_redacts_legacy_run_plaintext(legacy_run, options, message):
    with pytest.raises(UsageError, match=message) as exc_info:
        credentials.train(legacy_run, 3, resume=True, **options)
    assert SECRET not in str(exc_info.value) and "rotated" not in str(exc_info.value)


def test_legacy_run_is_found_by_rule_and_limits_without_run_dir(legacy_run):
    settings = json.loads((legacy_run / "settings.json").read_text())
    (legacy_run / "settings.json").write_text(json.dumps(settings | {"plateau": repr(Plateau())}))
    state = load(legacy_run / "last.pt")
    state["shared"]["plateau"] = Plateau().state_dict()
    torch.save(state, legacy_run / "last.pt")
    run_dir = Path(shutil.copytree(legacy_run, "runs/sequential/old"))
    assert credentials.train(None, 3, resume=True, plateau=True).run_dir == run_dir


def test_evaluate_redacts_legacy_run_plaintext(legacy_run, capsys):
    Path("tasks.py").write_text(
        "from tests.formats.credentials import create_task\ndef rotated(): return create_task('other')"
    )
    assert main(["evaluate", "run", "--task", f"{credentials.__file__}:create_task"]) == 0
    assert main(["evaluate", "run", "--task", "tasks.py:rotated"]) == 1
    printed_text = "".join(capsys.readouterr())
    assert "hub_token" in printed_text and SECRET not in printed_text


def test_legacy_stopper_state_loads_and_plaintext_is_removed(legacy_run):
    stopper = credentials.create_stopper()
    stopper.load_state_dict(load(legacy_run / "last.pt")["stopper"])
    assert stopper.best_check == 2 and SECRET not in str(stopper.state_dict())
