"""Parser for a training script's console output: `name: value` pairs with their epoch or step."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice

import pandas as pd

from ignite_es.analysis.logs.columns import (
    MAX_LINE_LENGTH,
    MESSAGE_TOKENS,
    SAMPLE_LINE_COUNT,
    SPLITS,
    build_columns,
    is_metric_name,
    is_table_row,
    tokenize_name,
)

_COUNTER = re.compile(
    r"(?i)(?<![a-z/])(?:(?P<epoch>ep(?:och)?)|(?:global.)?step|iter(?:ation)?)(?P<split>\(\w+\))?[\"']?\s*[:=#]?"
    r"\s*[\[\"']?\s*(?P<count>\d{1,3}(?:,\d{3})+\b(?!\.\d)|\d+(?:\.\d+)?)(?:\s*(?:/|of)\s*\d+)?[\]\"']?|^\[(?P<round>\d+)\]"
)
#: After one of these or a metric, the name of a counter is part of another name, as in `val_loss_epoch`.
_NAME_PREFIX = re.compile(r"\w+(?=_\Z)")
_SETTING_PREFIXES = ("best", "max", "min", "num", "total", "start", "warmup", "per")
#: It counts the epochs if nothing else does.
_LEADING_FRACTION = re.compile(r"^\[ *(?P<label>[A-Za-z]+ *\| *)?(?P<count>\d+)/\d+ *\]", re.MULTILINE)
_NAMED_EPOCH = re.compile(r"(?i)(?<![\w/])epoch\W{0,4}\d")
_LOG_LEVEL = r"\b(?:DEBUG|INFO|WARNING)\b"
#: The field before the level, and the field after it.
_LOGGER_NAMES = (
    re.compile(rf"(?<![\w.])([A-Za-z][\w.]{{0,80}})\W{{1,5}}{_LOG_LEVEL}"),
    re.compile(rf"{_LOG_LEVEL}\W{{1,9}}([A-Za-z][\w.]{{0,80}})(?= ?[:|\]-])"),
)
_RUN_LABEL = re.compile(r"(?i)\b(fold|trial|seed|run)\W{0,3}(\d+)\b(?!\.\d)")
#: Its name can contain a rounded score.
_CHECKPOINT_PATH = re.compile(r"(?<!\S)\S+\.(?:ckpt|pth?|h5|hdf5|keras|safetensors|bin)\b")
_VALUE = re.compile(
    r"(?i)(?:(?P<sign>[\"']? {0,40}[:=])\s*|\s+)(?:[\"'\[]|tensor\(|np\.float\d+\()?"
    r"(?P<number>[-+]?(?:\d+(?:(?:[.,]\d+)+|\.)?|\.\d+)(?:e[-+]?\d+)?|-?nan|-?inf)(?![\w:/]|[.,-]\d|\s?:)"
)
#: A second number that makes the score ambiguous, such as a running mean or the validation value.
_SECOND_NUMBER = re.compile(r"\s*(?:\(\s*|/\s*|-+>\s*|→\s*)[-+]?\d*\.\d+[\w+-]*\)?(?!%)")
_WORD = re.compile(r"[^\W\d]{3,}|\{")
_NAME_SUFFIX = re.compile(r"\s*\((\w+)\)")
_FIELD_SEPARATOR = re.compile(r"[,;|\t{}\[\]:\"'>*]|\s-+\s|^-+\s|\s{2,}|\.\.+")
#: A tqdm bar with its counts and times, up to its postfix.
_PROGRESS_BAR = re.compile(
    r":? {0,3}(?<!\d)(?P<percentage>\d{1,3})%\|[^|]*\|"
    r"(?: \S+ \[[\d:]+<[^\]=]*?(?:,|(?=\]))[^,\]=]*(?=[,\]]))?"
)
_NAMED_VALUE = re.compile(r"\b\w{1,80} ?[:=] ?-?\d*\.\d+")
#: A bar has no line break, so the next output can follow on its line.
_BAR_WITH_TRAILING_TEXT = re.compile(r"(\| \S+ \[\d+:\d\d[^\n\[\]]*\]) *(?=[^\s,\]])")
#: Matches the text up to the first counter if it says "best", as in "Best model from epoch 3".
_BEST_BEFORE_COUNTER = re.compile(r"(?i)(?:(?!epoch\W{0,4}\d).)*?best")


class ConsoleColumns(dict[str, pd.Series]):
    """Columns parsed from console output, where one check may be printed several times."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        #: The lines that state an epoch. The column `epoch` has only those with a value on the same line.
        self.epoch_by_row: dict[int, str] = {}
        #: The progress, by row, of the lines that are a progress bar.
        self.bar_percentages: dict[int, int] = {}
        self.validation_bar_rows: list[int] = []


def compute_line_template(line: str, value: str | None = None) -> tuple[str, ...]:
    """Return the words before `value`, or those around the epoch. They identify the print statement."""
    line = line[:MAX_LINE_LENGTH]
    if value is not None:
        return tuple(_WORD.findall(_PROGRESS_BAR.sub("", line).partition(value)[0]))
    match = next((match for match in _COUNTER.finditer(line) if match["epoch"]), None)
    before, after = (line[: match.start()], line[match.end() :]) if match else ("", "")
    return *_WORD.findall(before)[-1:], "", *_WORD.findall(after)[:1]


def is_console_log(text: str) -> bool:
    """Return `True` if `text` has more lines with named metrics than table rows."""
    lines = text.split("\n", SAMPLE_LINE_COUNT)[:SAMPLE_LINE_COUNT]
    table_row_count = sum(map(is_table_row, lines))
    if table_row_count >= 0.5 * len(lines):
        return False
    metric_lines = filter(_has_metric, text.split("\n"))
    return next(islice(metric_lines, max(1, table_row_count), None), None) is not None


def parse_console_log(text: str) -> ConsoleColumns:
    cells: dict[str, dict[int, str]] = defaultdict(dict)
    epoch = None
    text = _BAR_WITH_TRAILING_TEXT.sub("\\1\n", _remove_logger_name(text))
    if not _NAMED_EPOCH.search(text):
        text = _LEADING_FRACTION.sub(r"epoch \g<count> | \g<label>", text)
    columns = ConsoleColumns(text.split("\n"))
    for row, line in enumerate(columns.lines, 1):
        counters, pairs = _parse_line(line)
        if "epoch" in counters:
            mention = _BEST_BEFORE_COUNTER.match(line) if "best" in line.lower() else None
            if mention and epoch and float(counters["epoch"]) < float(epoch):
                # The rest of the line refers to an earlier check.
                counters, pairs = _parse_line(line[: mention.end() - len("best")].rstrip("(_"))
            elif pairs or not mention:  # Otherwise it follows only some checks.
                epoch = columns.epoch_by_row[row] = counters["epoch"]
        if "%|" in line and (bar := _PROGRESS_BAR.search(line)):
            columns.bar_percentages[row] = int(bar["percentage"])
            label = _NAMED_VALUE.sub("", line[: bar.start()])
            if {"val", "validating"} & tokenize_name(label):
                columns.validation_bar_rows.append(row)
        labels = _RUN_LABEL.findall(line[:MAX_LINE_LENGTH])
        for name, value in (*pairs, *counters.items(), *labels) if pairs else labels:
            cells[name].setdefault(row, value)
    _merge_improvement_messages(cells, columns.epoch_by_row)
    columns.update(build_columns({name: values for name, values in cells.items() if len(values) > 1}))
    return columns


def _merge_improvement_messages(cells: dict[str, dict[int, str]], epoch_by_row: dict[int, str]) -> None:
    """A script may print "New best val loss" instead of "val loss" in the epochs that improve."""
    messages = [name for name in cells if MESSAGE_TOKENS & tokenize_name(name) and "from" not in name]
    if not (messages and epoch_by_row):
        return
    epochs = pd.Series(epoch_by_row, dtype=float)
    epoch_indices = (epochs.diff() != 0).cumsum()
    names_by_tokens = {tokenize_name(name): name for name in cells}
    for message in messages:
        if (name := names_by_tokens.get(tokenize_name(message) - MESSAGE_TOKENS - {"new"})) is None:
            continue
        own, other = (epoch_indices.reindex(list(cells[key]), method="ffill") for key in (name, message))
        if not other[other < epoch_indices.iloc[-1]].isin(own).any():  # The last may be a summary.
            rows = other[~other.isin(own)].dropna().drop_duplicates().index
            cells[name] = dict(sorted((cells[name] | {row: cells[message][row] for row in rows}).items()))


def _remove_logger_name(text: str) -> str:
    """A name such as `dev` that every log record has says nothing about the split of any of them."""
    sample = text[: SAMPLE_LINE_COUNT * 100].rpartition("\n")[0]
    record_count = len(re.findall(_LOG_LEVEL, sample))
    for pattern in _LOGGER_NAMES if record_count else ():
        names = pattern.findall(sample)
        if names == names[:1] * record_count and names and _contains_split_name(names[0]):
            text = pattern.sub(partial(_remove_name, names[0]), text)
    return text


def _remove_name(name: str, match: re.Match[str]) -> str:
    return match[0].replace(name, "") if match[1] == name else match[0]


def _has_metric(line: str) -> bool:
    return any(is_metric_name(name) or _contains_split_name(name) for name, _ in _parse_line(line)[1])


def _parse_line(line: str) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """Return the counters, and the `(name, value)` pairs."""
    if len(line) > MAX_LINE_LENGTH:  # Do not cut a number.
        line = line[:MAX_LINE_LENGTH].rpartition(" ")[0]
    return _parse_fields(_PROGRESS_BAR.sub(" | ", line) if "%|" in line else line)


@lru_cache(maxsize=256)  # Without its bar, a redrawn line often repeats.
def _parse_fields(line: str) -> tuple[dict[str, str], list[tuple[str, str]]]:
    counters: dict[str, str] = {}

    def extract_counter(match: re.Match[str]) -> str:
        prefix = _NAME_PREFIX.search(match.string[max(0, match.start() - 40) : match.start()])
        if prefix and (is_metric_name(prefix[0]) or prefix[0].lower().endswith(_SETTING_PREFIXES)):
            return match[0]
        counters.setdefault(
            "epoch" if match["epoch"] else "step", (match["count"] or match["round"]).replace(",", "")
        )
        return f" | {(match['split'] or '').strip('()')} | "

    line = _CHECKPOINT_PATH.sub("", line).replace("\N{MINUS SIGN}", "-")
    return counters, list(_parse_pairs(_COUNTER.sub(extract_counter, line)))


def _parse_pairs(line: str) -> Iterator[tuple[str, str]]:
    """Yield `(name, value)` pairs. A split name such as "Valid" prefixes the following names without one."""
    start, section_split, sibling_split, pairs = 0, "", "", dict[str, str]()
    metric = ""  # That of the previous name, if a split follows it.
    for match in _VALUE.finditer(line):
        *preceding_fields, name = map(_strip_punctuation, _FIELD_SEPARATOR.split(line[start : match.start()]))
        if _is_split_name(name):  # As in "loss: train=0.5, valid=0.6".
            label = next(filter(None, reversed(preceding_fields)), metric)
            name = f"{label} {name}" if is_metric_name(label) and not _contains_split_name(label) else name
        is_valid_pair = match["sign"] or (is_metric_name(name) and not match["number"].isdigit())
        if not (is_valid_pair and re.search("[A-Za-z]", name)):
            continue
        start, value = match.end(), match["number"]
        if second_number := _SECOND_NUMBER.match(line, start):
            # The combined text is not a number, so selecting this column raises an error.
            start, value = second_number.end(), value + second_number[0]
        elif (suffix := _NAME_SUFFIX.match(line, start)) and _contains_split_name(suffix[1]):
            start, name = suffix.end(), f"{suffix[1]} {name}"
        section_split = next(
            (
                field
                for field in reversed(preceding_fields)
                if _contains_split_name(field) and len(field.split()) <= 3
            ),
            section_split,
        )
        if _contains_split_name(name):
            section_split = ""
            sibling_split = next(
                (word for word in re.split(r"[\W_]+", name) if _contains_split_name(word)), ""
            )
        else:  # After "Val Acc", a loss without a split name may still be the training loss.
            name = f"{section_split or ('' if 'loss' in name.lower() else sibling_split)} {name}".strip()
        head, _, last_word = name.rpartition(" ")
        metric = head if _is_split_name(last_word) else ""
        pairs[name] = value if pairs.get(name, value) == value else f"{pairs[name]} and {value}"
    return iter(pairs.items())


def _strip_punctuation(text: str) -> str:
    return text.strip(" .%-/" if text.count("(") == text.count(")") else " .%-/()")


@lru_cache(maxsize=4096)
def _contains_split_name(text: str) -> bool:
    return bool(tokenize_name(text) & SPLITS)


def _is_split_name(text: str) -> bool:
    return len(tokenize_name(text)) == 1 and _contains_split_name(text)
