"""The digest of a function's source text, and the names that it uses."""

import ast
import hashlib
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

#: A list on which the code calls only these methods is a log, and cannot affect a result.
_WRITE_METHODS = ("append", "extend")
#: A variable that is subtracted from one of these is a start time.
_CLOCKS = ("time", "perf_counter", "monotonic", "now")
type _FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source(NamedTuple):
    """A function's source text. The digest ignores its name, docstrings, annotations and formatting."""

    digest: str
    free_names: tuple[str, ...]
    #: The attribute names and string literals.
    member_names: frozenset[str]
    #: The variables and attributes whose members it selects at run time, as in `**config` or `config[key]`.
    container_names: frozenset[str]
    #: The variables and attributes by which it selects an item to read, as `fold` in `loaders[fold]`.
    index_names: frozenset[str]


def get_source(function: FunctionType) -> Source | None:
    """Return `None` if the source text is unavailable, as for a function created by `exec`."""
    return _read_source(function.__code__, inspect.getfile(function))


@lru_cache(maxsize=1024)
def _read_source(code: CodeType, filename: str) -> Source | None:
    linecache.checkcache(filename)
    try:
        text = "".join(inspect.findsource(code)[0])
        nodes = _index_functions(text).get(code.co_firstlineno, [])
    except (OSError, SyntaxError):
        return None
    nodes = [node for node in nodes if getattr(node, "name", "<lambda>") == code.co_name]
    if len(nodes) > 1:  # Of the lambdas on this line, select the innermost that contains all of the code.
        spans = [span for span in code.co_positions() if span[2] or span[3]]
        nodes = [node for node in nodes if all(_contains_span(node, span) for span in spans)]
    # The file may have been edited since it was imported.
    names = {getattr(node, "id", None) for node in ast.walk(nodes[-1])} if nodes else set()
    return _parse_function(nodes[-1]) if nodes and set(code.co_freevars) <= {*names, "__class__"} else None


@lru_cache(maxsize=16)
def _index_functions(text: str) -> dict[int, list[_FunctionNode]]:
    """Return the functions by their first line, outer ones first."""
    index: dict[int, list[_FunctionNode]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            first_node = [*getattr(node, "decorator_list", ()), node][0]
            index.setdefault(first_node.lineno, []).append(node)
    return index


def _contains_span(node: Any, span: Any) -> bool:
    body, (line, end_line, column, end_column) = node.body, span
    starts_inside = (body.lineno, body.col_offset) <= (line, column)
    return starts_inside and (end_line, end_column) <= (body.end_lineno, body.end_col_offset)


def _parse_function(function: _FunctionNode) -> Source:
    body = function.body if isinstance(function.body, list) else [function.body]
    nodes = [node for statement in body for node in ast.walk(statement)]
    log_nodes = set[ast.AST]()
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr in _WRITE_METHODS:
            log_nodes.add(node.value)
        elif isinstance(node, ast.Call) and _get_name(node.func) == "print":
            log_nodes.update(ast.walk(node))
        elif (
            isinstance(node, ast.BinOp)
            and isinstance(node.left, ast.Call)
            and _get_name(node.left.func) in _CLOCKS
        ):
            log_nodes.add(node.right)
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in log_nodes]
    local_names = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
    local_names |= {node.arg for node in (*ast.walk(function.args), *nodes) if isinstance(node, ast.arg)}
    for node in nodes:
        local_names -= set(node.names) if isinstance(node, ast.Global | ast.Nonlocal) else set()
    member_names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in log_nodes}
    member_names |= {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    indices = (n.slice for n in nodes if isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Load))
    index_nodes = (n for index in indices for n in ast.walk(index) if n is index or isinstance(n, ast.Name))
    tokens = repr(list(_iter_tokens([function.args, *body])))
    return Source(
        hashlib.sha256(tokens.encode(errors="backslashreplace")).hexdigest()[:16],
        tuple(sorted({node.id for node in names} - local_names)),
        frozenset(member_names),
        frozenset(filter(None, map(_get_container_name, nodes))),
        frozenset(filter(None, map(_get_name, index_nodes))),
    )


def _get_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _get_container_name(node: ast.AST) -> str | None:
    match node:
        case ast.Subscript(slice=ast.Constant()) | ast.Call(func=ast.Name(), args=[_, ast.Constant(), *_]):
            return None
        case ast.Subscript(value=value) | ast.keyword(arg=None, value=value):
            return _get_name(value)
        case ast.Call(func=ast.Name(id="getattr" | "vars" | "asdict"), args=[value, *_]):
            return _get_name(value)
        case ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(), *_]):
            return None
        case ast.Call(func=ast.Attribute(attr="get" | "items" | "values", value=value)):
            return _get_name(value)
    return None


def _iter_tokens(node: Any) -> Iterator[Any]:
    """Serialize a syntax tree. Unlike `ast.dump`, this omits empty fields, which Python versions add."""
    if isinstance(node, list):
        for item in node:
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):
                yield from _iter_tokens(item)
    elif isinstance(node, ast.Constant):
        yield repr(node.value)
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if value and name not in ("annotation", "returns", "ctx"):
                yield name
                yield from _iter_tokens(value)
        yield ")"
    else:
        yield node
