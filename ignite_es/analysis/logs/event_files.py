"""Parser for the scalars in TensorBoard event files."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import pandas as pd
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event

from ignite_es.analysis.logs.columns import Columns, build_columns
from ignite_es.errors import UsageError

_RECORD_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_FLOAT_FORMATS = {types_pb2.DT_FLOAT: struct.Struct("<f"), types_pb2.DT_DOUBLE: struct.Struct("<d")}


def read_event_files(files: Iterable[Path], root: Path) -> Columns:
    """Return `step`, `wall_time` and one column per tag, prefixed with its directory relative to `root`.

    Values that were written consecutively at the same step share a row.
    """
    cells: dict[str, dict[int, float]] = defaultdict(dict)
    steps: list[int] = []
    times: list[float] = []
    for file in sorted(files, key=_get_creation_order):
        prefix = "".join(f"{directory}/" for directory in file.parent.relative_to(root).parts)
        last_step = None
        for tag, value, step, time in _read_scalars(file):
            column = cells[prefix + tag]
            if step != last_step or len(steps) - 1 in column:
                steps.append(step)
                times.append(time)
                last_step = step
            column[len(steps) - 1] = value
    if not cells:
        raise UsageError(
            "The event files contain no scalars. Pass the directory of a run that logged validation."
        )
    return build_columns(cells, float) | {
        "step": pd.Series(np.array(steps, float)),
        "wall_time": pd.Series(np.array(times)),
    }


def _get_creation_order(file: Path) -> list[int]:
    """Return a sort key: an event file's name starts with a timestamp and ends with a serial number."""
    return [int(number) for number in re.findall(r"\d+", file.name)]


def _read_scalars(file: Path) -> Iterator[tuple[str, float, int, float]]:
    try:
        for record in _read_records(file):
            event = Event.FromString(record)
            for value in event.summary.value:
                number = (
                    value.simple_value if value.HasField("simple_value") else _unpack_scalar(value.tensor)
                )
                if number is not None:
                    yield value.tag, number, event.step, event.wall_time
    except (DecodeError, struct.error):
        raise UsageError(f"{file.name} is damaged, or is not an event file. Move it elsewhere.") from None


def _unpack_scalar(tensor: Any) -> float | None:
    if tensor.dtype not in _FLOAT_FORMATS or tensor.tensor_shape.dim:
        return None
    if content := tensor.tensor_content:
        return _FLOAT_FORMATS[tensor.dtype].unpack(content)[0]
    return next(iter(tensor.float_val or tensor.double_val), 0.0)


def _read_records(file: Path) -> Iterator[bytes]:
    """Like TensorBoard, stop at a partially written record. Also stop at the NUL padding of a crash."""
    with file.open("rb") as stream:
        while len(header := stream.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size:
            length, length_checksum = _RECORD_HEADER.unpack(header)
            if _compute_checksum(header[:8]) == length_checksum:
                record, checksum = stream.read(length), stream.read(4)
                if len(checksum) == 4 and _compute_checksum(record) == int.from_bytes(checksum, "little"):
                    yield record
                    continue
                is_unfinished = len(checksum) < 4 or checksum.endswith(b"\0")
            else:
                is_unfinished = header.endswith(b"\0")
            if not is_unfinished or stream.read().strip(b"\0"):
                raise DecodeError


def _compute_checksum(data: bytes) -> int:
    """Return the masked CRC-32C of the TFRecord format."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
