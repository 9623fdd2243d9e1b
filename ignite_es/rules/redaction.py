"""Replacement of text that may contain credentials with digests."""

import ast
import hashlib
import re
from functools import lru_cache

_DIGEST = re.compile(r"digest:[0-9a-f]{16}")
#: Numbers, booleans and `None`, alone or in tuples and lists.
_NUMERIC_LITERAL = re.compile(r"(?:[-+\d.,()\[\] ]|(?<=\d)e(?=[-+])|True|False|None|inf|nan)+")
#: The string arguments of rules that are not redacted: a metric's name and its mode.
_PUBLIC_ARGUMENTS = ("monitor", "mode")


def redact_text(text: str) -> str:
    """Return a digest that is equal for equal text. Text that is already a digest is returned unchanged."""
    if is_digest(text):
        return text
    return f"digest:{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:16]}"


def is_digest(text: str) -> bool:
    return bool(_DIGEST.fullmatch(text))


def is_numeric_literal(text: str) -> bool:
    return bool(_NUMERIC_LITERAL.fullmatch(text))


def format_rule(rule: object) -> str:
    """Return the rule's repr for a message, a report or a file."""
    return redact_rule(repr(rule))


@lru_cache(maxsize=64)
def redact_rule(description: str) -> str:
    """Replace each non-numeric argument in a rule's description with its digest.

    A user's rule may have a field such as a webhook URL. This function takes text and is idempotent, so
    that it also converts the descriptions in older checkpoints.
    """
    try:
        tree = ast.parse(description, mode="eval")
        return ast.unparse(tree) if _redact_arguments(tree.body) else description
    except (SyntaxError, ValueError):
        return redact_text(description)


def _redact_arguments(node: ast.expr) -> bool:
    """Redact the expression in place, and return whether it had a private argument."""
    match node:
        case ast.BinOp(left, ast.BitOr() | ast.BitAnd(), right):
            return _redact_arguments(left) | _redact_arguments(right)
        case ast.Call(ast.Name(), args, keywords):
            before = ast.dump(node)
            node.args = [_redact_value(value) for value in args]
            for keyword in keywords:
                if not (keyword.arg in _PUBLIC_ARGUMENTS and isinstance(keyword.value, ast.Constant)):
                    keyword.value = _redact_value(keyword.value)
            return ast.dump(node) != before
    raise ValueError("The description is not an expression of rules.")


def _redact_value(node: ast.expr) -> ast.expr:
    text = ast.unparse(node)
    if is_numeric_literal(text) or is_digest(text.strip("'")):
        return node
    return ast.Constant(redact_text(text))
