"""What the property test draws: a host, a model, the stopper's options, an ending and the user's code."""

from dataclasses import dataclass, fields
from importlib.util import find_spec

from hypothesis import strategies as st

from tests.invariants.models import MODEL_FACTORIES

STEPS_PER_EPOCH = 4
_REQUIRED_MODULES = {
    "plain": [],
    "ignite": [],
    "lightning": ["lightning"],
    "transformers": ["transformers", "accelerate"],
}
INSTALLED_HOSTS = [host for host, modules in _REQUIRED_MODULES.items() if all(map(find_spec, modules))]
#: The models that a host cannot train or save, even without a stopper.
_UNSUPPORTED_MODELS = {"transformers": {"lazy", "sparse", "tied", "extra state"}}
SECOND_RUNS = ("new stopper", "same stopper", "same stopper and model")
CHECKPOINT_RESUMES = ("resume after interrupt", "resume after completion")
RESUMES = (*CHECKPOINT_RESUMES, "continue")


@dataclass(frozen=True, repr=False)
class Scenario:
    """`draw_scenario` lists the values of each field."""

    host: str
    model: str = "batch norm"
    seed: int = 0

    # The stopper.
    rule: str = "patience"
    average: bool | float = False
    plateau: str | None = None
    keep: str = "all"
    storage: str = "memory"
    overwrite: bool = False
    tensorboard: bool = False

    # The schedule and the ending.
    max_epochs: int = 5
    validation_interval: int = 1  # In epochs.
    #: After this epoch the training labels are wrong, so the validation loss rises and the stopper stops.
    divergence_epoch: int | None = None
    #: What happens at `fault_step`, unless the run has ended before.
    fault: str | None = None
    fault_step: int = 14

    # The user's code. Loggers, and callbacks before and after the stopper's, are always present.
    user_ema: bool = False
    constraint: str | None = None
    loss_parameters: bool = False
    optimizers: str = "single"
    checkpoints: str | None = None
    foreign_files: str | None = None

    #: A second run on another fold, or a repetition of the run that is split after `split_epoch`.
    follow_up: str | None = None
    split_epoch: int = 2
    #: The steps between the checkpoint of `split_epoch` and the interrupt.
    lost_steps: int = 1

    def __repr__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        arguments = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"Scenario({', '.join(arguments)})"


@st.composite
def draw_scenario(draw):
    """Each field shrinks towards its first value."""
    # With one strategy for each field, Hypothesis's mutations make most scenarios near duplicates.
    random_bytes = iter(draw(st.binary(min_size=32, max_size=32)))

    def choose(*values):
        return values[next(random_bytes) % len(values)]

    host = choose(*INSTALLED_HOSTS)
    model = choose(*(name for name in MODEL_FACTORIES if name not in _UNSUPPORTED_MODELS.get(host, ())))
    storage = choose("memory", "path", "path only", *["checkpoint_dir"] * (host == "ignite"))
    interval, divergence_epoch = choose(1, 1, 2), choose(None, 2, 3)
    follow_ups = [None, *SECOND_RUNS, *RESUMES, "resume after interrupt"]
    if host == "transformers":  # A second `train` starts at step 0.
        follow_ups.remove("continue")
    if model == "lazy":  # Its parameters cannot be made uninitialized again.
        follow_ups.remove("same stopper and model")
    follow_up = choose(*follow_ups)
    checkpoints = ["every epoch", *["before validation"] * (host in ("lightning", "transformers"))]
    if follow_up not in CHECKPOINT_RESUMES:
        checkpoints = [None, "monitored", "latest", *checkpoints]
    faults = ["terminate", "error", "interrupt", "error in validation", "interrupt in validation", "nan"]
    has_one_optimizer = host == "transformers" or model in ("sparse", "max norm")
    return Scenario(
        host=host,
        model=model,
        seed=choose(0, 1, 2, 3),
        rule=choose("patience", "auto"),
        average=choose(False, True, 0.5),
        plateau=choose(None, None, "reduce", "rewind"),
        keep=choose("all", "trainable"),
        storage=storage,
        overwrite=storage != "memory" and choose(False, False, True),
        tensorboard=choose(False, True),
        max_epochs=choose(5, 6, 9) if divergence_epoch else choose(5, 6),
        validation_interval=interval,
        divergence_epoch=divergence_epoch,
        fault=(fault := choose(*faults) if choose(False, True) else None),
        fault_step=choose(14, 16, 17, *[2] * (follow_up not in RESUMES)) if fault else 14,
        user_ema=choose(False, False, True),
        constraint=choose(None, None, "prune", "clamp"),
        loss_parameters=choose(False, False, True),
        optimizers="single" if has_one_optimizer else choose("single", "several", "toggled"),
        checkpoints=choose(*checkpoints),
        foreign_files=choose(None, "beside", "beside", "beside", *["at path"] * (follow_up is None)),
        follow_up=follow_up,
        # The Hugging Face Trainer validates after its last step, so it is split only at a validation.
        split_epoch=choose(2, *[3] * (interval == 1 or host != "transformers")),
        lost_steps=choose(1, 6, 10) if follow_up == "resume after interrupt" else 1,
    )
