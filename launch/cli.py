"""The `ncp` command. Commands import what is heavy when they run, so that `--help` is instant."""

import os
import sys
from importlib import import_module

import typer

from ..errors import InputError

#: In the order of a project's life. Each is the function of its name in the module of its name.
COMMANDS = "tokenize data plan fetch train submit sweep compare report concepts eval generate export"

app = typer.Typer(
    help="Pretrain language models with Next Concept Prediction.\n\nExample: ncp train tiny data.paths=shards/mine",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in COMMANDS.split():
    app.command(name)(getattr(import_module(f".commands.{name}", __package__), name))


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="ncp")
    except InputError as error:
        if not error.reported_elsewhere:
            print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
