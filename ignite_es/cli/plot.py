"""Plot the curves of one or more runs."""

import argparse
from pathlib import Path

from ignite_es.errors import escape_controls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run directory")
    parser.add_argument("-o", "--output", type=Path, default=Path("curves.png"), help="a .png, .svg or .pdf")
    parser.add_argument("--metric", nargs="+", default=(), metavar="NAME", help="the metrics to plot")
    parser.add_argument("--label", nargs="+", default=(), metavar="TEXT", help="one label per run")


def run_command(args: argparse.Namespace) -> int:
    from ignite_es.analysis.plot import plot

    plot(args.runs, args.output, args.metric, args.label)
    print(escape_controls(f"Wrote {args.output}"))
    return 0
