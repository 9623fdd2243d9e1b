"""Parser for `--rule` expressions. The text is never executed."""

import ast

from ignite_es.errors import UsageError
from ignite_es.rules.auto import Auto
from ignite_es.rules.base import Rule
from ignite_es.rules.limits import Diverged, Target, TimeLimit
from ignite_es.rules.patience import Patience
from ignite_es.rules.prechelt import GeneralizationLoss, ProgressQuotient, SuccessiveRises
from ignite_es.rules.trend import Trend

RULES = (
    Auto,
    Patience,
    Trend,
    GeneralizationLoss,
    ProgressQuotient,
    SuccessiveRises,
    Target,
    Diverged,
    TimeLimit,
)
MAX_RULE_LENGTH = 1000
_RULES_BY_NAME = {rule.__name__.lower(): rule for rule in RULES}


def parse_rule(text: str) -> Rule:
    """Parse a rule expression in Python syntax, such as `"Patience(5) | TimeLimit(3600)"`."""
    if len(text) > MAX_RULE_LENGTH:
        raise UsageError(f"A rule can have at most {MAX_RULE_LENGTH:,} characters, got {len(text):,}.")
    try:
        return _build_rule(ast.parse(text.strip(), mode="eval").body)
    except UsageError:
        raise
    except TypeError as error:
        raise UsageError(f"Cannot build the rule {text!r}: {str(error).replace('.__init__', '')}.") from None
    except (SyntaxError, ValueError, RecursionError):
        raise UsageError(
            f"Cannot read the rule {text!r}. Write it like \"Patience(5, monitor='loss') | TimeLimit(60)\"."
        ) from None


def _build_rule(node: ast.expr) -> Rule:
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return _build_rule(left) | _build_rule(right)
        case ast.BinOp(left, ast.BitAnd(), right):
            return _build_rule(left) & _build_rule(right)
        case ast.Name(name):
            return _get_rule_type(name)()
        case ast.Call(ast.Name(name), args, keywords):
            options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
            return _get_rule_type(name)(*map(ast.literal_eval, args), **options)
    raise SyntaxError


def _get_rule_type(name: str) -> type[Rule]:
    if rule := _RULES_BY_NAME.get(name.lower().replace("_", "")):
        return rule
    raise UsageError(f"There is no rule {name!r}. The rules are: {', '.join(r.__name__ for r in RULES)}.")
