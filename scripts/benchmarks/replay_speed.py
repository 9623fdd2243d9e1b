"""Time `ignite-es replay`, from start to exit, on a short and a long log in each format.

The curve improves at every check, which is the worst case: no rule stops, so every check is processed.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from timing import Timer


def generate_records(point_count: int) -> Iterator[dict[str, float]]:
    return ({"epoch": n, "train_loss": 1 / n, "val_loss": 0.1 + 1 / n} for n in range(1, point_count + 1))


def write_csv(path: Path, point_count: int) -> None:
    rows = (",".join(map(str, record.values())) + "\n" for record in generate_records(point_count))
    path.write_text("epoch,train_loss,val_loss\n" + "".join(rows))


def write_json_lines(path: Path, point_count: int) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in generate_records(point_count)))


def write_events(path: Path, point_count: int) -> None:
    with path.open("wb") as file:
        for step in range(point_count):
            event = Event(wall_time=1.7e9 + step, step=step)
            event.summary.value.add(tag="val_loss", simple_value=point_count - step)
            RecordWriter(file).write(event.SerializeToString())


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, nargs="+", default=[100, 1_000_000])
    writers = {"log.csv": write_csv, "log.jsonl": write_json_lines, "events.out.tfevents.1": write_events}
    for point_count in parser.parse_args().points:
        for name, write in writers.items():
            with tempfile.TemporaryDirectory() as directory:
                write(log := Path(directory, name), point_count)
                command = [sys.executable, "-m", "ignite_es", "replay", str(log)]
                timers = Timer(), Timer(get_child_cpu_seconds)
                subprocess.run(command, check=True, capture_output=True)
                wall_seconds, cpu_seconds = (timer.get_elapsed_seconds() for timer in timers)
            print(
                f"{name:22} {point_count:>9,} points {wall_seconds:6.2f} s {cpu_seconds:6.2f} s of CPU",
                flush=True,
            )


if __name__ == "__main__":
    main()
