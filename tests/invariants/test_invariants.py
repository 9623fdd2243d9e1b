"""Non-interference, score integrity, isolation and resume, in every host and through public names only.

To draw more scenarios, set `IGNITE_ES_SCENARIO_COUNT`.
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis import HealthCheck, event, example, given, settings

from tests.invariants.oracles import find_violations
from tests.invariants.regressions import REGRESSIONS
from tests.invariants.scenario import INSTALLED_HOSTS, draw_scenario

SCENARIO_COUNT = int(os.environ.get("IGNITE_ES_SCENARIO_COUNT", "70"))


def add_regressions(test):
    for name, scenario in REGRESSIONS.items():
        if scenario.host in INSTALLED_HOSTS:
            test = example(scenario).via(name)(test)
    return test


@settings(max_examples=SCENARIO_COUNT, suppress_health_check=[HealthCheck.too_slow])
@add_regressions
@given(draw_scenario())
def test_invariants_hold(scenario):
    event("host", scenario.host)
    with TemporaryDirectory() as directory:
        violations = [": ".join(violation) for violation in find_violations(scenario, Path(directory))]
    assert not violations, "\n".join(violations)
