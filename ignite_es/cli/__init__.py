"""The command-line interface. Each command module has `add_arguments(parser)` and `run_command(args)`."""
