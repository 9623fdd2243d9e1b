"""The `ignite-es` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from ignite_es import __version__
from ignite_es.cli import compare, evaluate, listing, plot, replay, train
from ignite_es.errors import UsageError, escape_controls

# These modules import torch and other slow dependencies inside `run_command`, to keep `--help` fast.
COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "list": listing,
    "plot": plot,
    "replay": replay,
    "compare": compare,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {escape_controls(message)}\nSee `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="ignite-es", description="Early stopping for PyTorch that you can trust.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command].run_command(args)
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
