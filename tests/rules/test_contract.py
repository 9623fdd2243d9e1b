"""Invariants that every rule must satisfy."""

import io
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ignite_es import UsageError
from ignite_es.rules import Reason, StoppingPolicy, parse_rule
from ignite_es.rules.parse import RULES
from tests.helpers import assert_same

RULE_EXPRESSIONS = [
    "Auto()",
    "Auto(min_gain=0.3, monitor='accuracy')",
    "Patience(2)",
    "Patience(3, min_delta=0.1, relative=True)",
    "Patience(2, monitor='accuracy', smoothing=0.5)",
    "Trend()",
    "Trend(budget=30)",
    "GeneralizationLoss(20)",
    "ProgressQuotient(0.1, strip=2)",
    "SuccessiveRises(2, strip=2)",
    "Target(0.2)",
    "Diverged(1.8)",
    "TimeLimit(6)",
    "Patience(3) | Target(0.15)",
    "(Patience(2) | Trend()) & GeneralizationLoss(5)",
]
parametrize_rules = pytest.mark.parametrize("expression", RULE_EXPRESSIONS)
loss_curves = st.lists(
    st.floats(0.1, 2) | st.sampled_from([1.0, math.nan, math.inf]), min_size=1, max_size=25
)


def update_policy(policy, loss):
    checks = policy.progress.checks + 1
    return policy.update(
        {"loss": loss, "accuracy": -loss, "train_loss": 1 / checks}, checks
    ), policy.get_stop_reason()


def create_policy(expression, **options):
    return StoppingPolicy(parse_rule(expression), on_nonfinite="miss", **options)


def test_contract_covers_every_rule_and_reasons_are_unique():
    assert all(any(expression.startswith(rule.__name__) for expression in RULE_EXPRESSIONS) for rule in RULES)
    assert len({rule.reason for rule in RULES}) == len(RULES)


@parametrize_rules
def test_repr_round_trips_through_parse_rule(expression):
    assert repr(parse_rule(expression)) == expression


@parametrize_rules
@given(losses=loss_curves)
def test_state_round_trip_after_every_check_preserves_decisions(expression, losses):
    uninterrupted, restarted = create_policy(expression), create_policy(expression)
    for loss in losses:
        assert update_policy(uninterrupted, loss) == update_policy(restarted, loss)
        state, restarted = restarted.state_dict(), create_policy(expression)
        restarted.load_state_dict(state)
        assert restarted.get_stop_reason() == uninterrupted.get_stop_reason()
    file = io.BytesIO()
    torch.save(state, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), uninterrupted.state_dict())


@parametrize_rules
@given(losses=loss_curves)
def test_best_is_first_minimum_and_reset_clears_state(expression, losses):
    policy = create_policy(expression)
    initial_state, names = policy.state_dict(), policy.rule.curves().keys()
    for loss in losses:
        update_policy(policy, loss)
        assert policy.rule.curves().keys() == names
    finite = list(filter(math.isfinite, losses))
    assert policy.best_check == (losses.index(min(finite)) + 1 if finite else None)
    policy.reset()
    assert_same(policy.state_dict(), initial_state)


@parametrize_rules
@given(losses=loss_curves)
def test_forgive_and_min_checks_suppress_no_improvement_stops(expression, losses):
    reset_policy, min_checks_policy = create_policy(expression), create_policy(expression, min_checks=100)
    for loss in losses:
        update_policy(reset_policy, loss), update_policy(min_checks_policy, loss)
        reset_policy.reset_wait_count()
        assert {reset_policy.get_stop_reason(), min_checks_policy.get_stop_reason()} <= {
            None,
            Reason.TARGET,
            Reason.DIVERGED,
            Reason.TIME_LIMIT,
        }


@pytest.mark.parametrize(
    "expression",
    [expression for expression in RULE_EXPRESSIONS if "Time" not in expression and "delta" not in expression],
)
def test_improving_run_does_not_stop(expression):
    policy = create_policy(expression)
    assert {update_policy(policy, 1.5 * 0.95**check)[1] for check in range(25)} == {None}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("Patients(3)", "no rule 'Patients'"),
        ("Patience(0)", "at least 1"),
        ("Patience(3, smoothing=1)", "below 1"),
        ("Patience()", "missing"),
        ("Patience(3) or Trend()", "Cannot read"),
        ("Patience(open('x', 'w'))", "Cannot read"),
    ],
)
def test_invalid_rule_expression_raises(expression, message):
    with pytest.raises(UsageError, match=message):
        parse_rule(expression)


def test_rules_do_not_import_torch():
    code = "import sys, ignite_es.rules; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
