import json
import math
import random
from collections.abc import Callable, Sequence

import pytest

from ignite_es.errors import UsageError
from ignite_es.rules import Reason, StoppingPolicy, Trend
from ignite_es.rules.monitor import Mode


def create_curve(
    score_fn: Callable[[int], float], noise: float = 0.0, seed: int = 0, checks: int = 100
) -> list[float]:
    rng = random.Random(seed)
    return [score_fn(t) + rng.gauss(0, noise) for t in range(checks)]


def create_converging_curve(seed: int = 0) -> list[float]:
    return create_curve(lambda t: 1 + math.exp(-t / 3), noise=0.03, seed=seed, checks=300)


def run_until_stop(policy: StoppingPolicy, scores: Sequence[float]) -> int | None:
    """Return the check number at which `policy` stops, or None."""
    for score in scores:
        policy.update(score)
        if policy.get_stop_reason():
            assert policy.get_stop_reason() is Reason.TREND
            return policy.progress.checks
    return None


def find_stop_check(scores: Sequence[float], mode: Mode = "min", budget: int | None = 100) -> int | None:
    return run_until_stop(StoppingPolicy(Trend(budget), mode=mode, on_nonfinite="miss"), scores)


@pytest.mark.parametrize("budget", [None, 100])
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("offset", [1e9, 1.0, 0.5, 0.0, -3.0])
class TestScoreOffset:
    def test_flat_curve_stops(self, offset: float, mode: Mode, budget: int | None) -> None:
        assert find_stop_check([offset] * 100, mode, budget) == 9

    def test_worsening_curve_stops(self, offset: float, mode: Mode, budget: int | None) -> None:
        sign = 1 if mode == "min" else -1
        assert find_stop_check(create_curve(lambda t: offset + sign * t / 1000), mode, budget)

    def test_constant_improvement_never_stops(self, offset: float, mode: Mode, budget: int | None) -> None:
        sign = 1 if mode == "min" else -1
        assert (
            find_stop_check(create_curve(lambda t: offset - sign * t / 1000, checks=300), mode, budget)
            is None
        )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("mode", "start", "end", "noise"),
    [
        ("min", 1.0, 0.5, 0.005),
        ("min", 1000.0, 999.0, 0.01),
        ("min", -1.0, -2.0, 0.01),
        ("min", 1.0, -1.0, 0.03),
        ("max", -2.0, -1.0, 0.01),
        ("max", 0.97, 0.98, 0.0001),
    ],
)
class TestWithNoise:
    def test_steady_improvement_does_not_stop(
        self, mode: Mode, start: float, end: float, noise: float, seed: int
    ) -> None:
        assert (
            find_stop_check(create_curve(lambda t: start + (end - start) * t / 100, noise, seed), mode)
            is None
        )

    def test_stops_after_improvement_ends(
        self, mode: Mode, start: float, end: float, noise: float, seed: int
    ) -> None:
        scores = create_curve(lambda t: start + (end - start) * min(t / 20, 1), noise, seed, checks=200)
        assert 20 < (find_stop_check(scores, mode) or 0) < 150


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("factor", [1e-12, 100, 1e12])
def test_stop_check_is_scale_invariant(mode: Mode, factor: float) -> None:
    scores = (
        create_converging_curve() if mode == "min" else [1 - loss / 20 for loss in create_converging_curve()]
    )
    assert find_stop_check(scores, mode) is not None
    assert find_stop_check([factor * score for score in scores], mode) == find_stop_check(scores, mode)


def test_noise_around_zero_stops() -> None:
    assert find_stop_check(create_curve(lambda t: 0, noise=1, checks=300), budget=None)


def test_higher_noise_delays_stop() -> None:
    low_noise_stop, high_noise_stop = (
        find_stop_check([9.0, *[1.0, 1.0 + amplitude] * 50]) for amplitude in (0.01, 0.3)
    )
    assert low_noise_stop and high_noise_stop and low_noise_stop < high_noise_stop


def test_rule_budget_overrides_engine_max_checks() -> None:
    def find_stop_check_with_max_checks(rule: Trend) -> int | None:
        policy = StoppingPolicy(rule)
        policy.set_max_checks(1000)
        return run_until_stop(policy, create_converging_curve())

    assert find_stop_check_with_max_checks(Trend()) == find_stop_check(create_converging_curve(), budget=1000)
    assert (
        find_stop_check_with_max_checks(Trend(50))
        == find_stop_check(create_converging_curve(), budget=50)
        != find_stop_check_with_max_checks(Trend())
    )


def test_plateau_beyond_budget_stops() -> None:
    assert find_stop_check(create_curve(lambda t: 1 - min(t, 60) / 100), budget=50)


def test_warmup_only_reduces_remaining_budget() -> None:
    stopped = run_until_stop(StoppingPolicy(Trend(600), warmup=500), [9.0] * 500 + create_converging_curve())
    assert stopped and stopped - 500 == find_stop_check(create_converging_curve(), budget=100)


@pytest.mark.parametrize(("budget", "reason"), [(100, Reason.TREND), (10_000, None)])
def test_loaded_state_uses_new_budget(budget: int, reason: Reason | None) -> None:
    stopped, resumed = StoppingPolicy(Trend(100)), StoppingPolicy(Trend(budget))
    run_until_stop(stopped, create_converging_curve())
    resumed.load_state_dict(stopped.state_dict())
    assert resumed.get_stop_reason() is reason


def test_resumed_run_stops_at_same_check() -> None:
    scores, first, second = create_converging_curve(), StoppingPolicy(Trend(100)), StoppingPolicy(Trend(100))
    assert run_until_stop(first, scores[:8]) is None
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert run_until_stop(second, scores[8:]) == find_stop_check(scores)


def test_forgive_resets_wait_count() -> None:
    policy = StoppingPolicy(Trend())
    assert run_until_stop(policy, [1.0] * 20) == 9
    policy.reset_wait_count()
    assert not policy.get_stop_reason()
    assert run_until_stop(policy, [1.0] * 20) == 17


def test_nonfinite_scores_count_as_non_improving() -> None:
    assert find_stop_check([math.nan] * 30) == 17
    assert find_stop_check([3.0, 2.0, 1.0] + [math.inf] * 97)


def test_occasional_nonfinite_scores_do_not_stop_improving_run() -> None:
    assert find_stop_check(create_curve(lambda t: math.nan if t % 10 == 0 else 1 - t / 200)) is None


def test_extreme_scores_yield_finite_diagnostics() -> None:
    policy = StoppingPolicy(Trend(), on_nonfinite="miss")
    names = policy.rule.curves().keys()
    for score in (math.nan, 1e308, -1e308, 0.0, -5e-324, 5e-324, 0.0):
        policy.update(score)
        assert policy.rule.curves().keys() == names
        assert all(map(math.isfinite, policy.rule.curves().values()))


@pytest.mark.parametrize("budget", [0, -1, 2.5, True, "10"])
def test_invalid_budget_raises(budget: int) -> None:
    with pytest.raises(UsageError, match="budget must be a whole number"):
        Trend(budget)


def test_early_plateau_with_large_budget_does_not_stop() -> None:
    scores = create_curve(lambda t: 1 + math.exp(-t) - 0.5 * (t > 60), noise=0.002, checks=1000)
    assert 61 < (find_stop_check(scores, budget=1000) or 0) < 200
