"""Stopping rules and the stopping policy. Pure Python, without torch or file I/O."""

from ignite_es.rules.auto import Auto
from ignite_es.rules.base import Check, Progress, Reason, Rule
from ignite_es.rules.limits import Diverged, Target, TimeLimit
from ignite_es.rules.parse import parse_rule
from ignite_es.rules.patience import Patience
from ignite_es.rules.policy import StoppingPolicy
from ignite_es.rules.prechelt import GeneralizationLoss, ProgressQuotient, SuccessiveRises
from ignite_es.rules.trend import Trend

__all__ = [
    "Auto",
    "Check",
    "Diverged",
    "GeneralizationLoss",
    "Patience",
    "Progress",
    "ProgressQuotient",
    "Reason",
    "Rule",
    "StoppingPolicy",
    "SuccessiveRises",
    "Target",
    "TimeLimit",
    "Trend",
    "parse_rule",
]
