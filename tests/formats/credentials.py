"""A task and a rule that hold credentials. A released version trained them into `run-2-credentials`."""

from dataclasses import dataclass
from functools import partial

from sklearn.metrics import f1_score

from ignite_es import EarlyStopping
from ignite_es.rules import Patience, Rule
from tests.helpers import network, quick_fit, small_task

SECRET = "PLACEHOLDER"


@dataclass(repr=False)
class Notify(Rule):
    webhook_url: str
    retry_count: int = 1

    def is_met(self, progress):
        return False


def create_stopper(webhook_url=f"https://example.invalid/{SECRET}"):
    return EarlyStopping(rule=Patience(9, monitor="loss") | Notify(webhook_url, retry_count=3))


def create_task(hub_token=f"hf_{SECRET}"):
    model = network()
    model.hub_token, model[0].connection_string = hub_token, SECRET + "x" * 80
    return small_task(model, metrics={"f1": partial(f1_score, average="macro")})


def train(run_dir, max_epochs, task=create_task, **options):
    return quick_fit(
        task,
        run_dir=run_dir,
        max_epochs=max_epochs,
        **{"stopping": create_stopper(), "curves": True} | options,
    )
