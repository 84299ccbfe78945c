"""The `ncp` command. Commands import what is heavy when they run, so that `--help` is instant."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from ..errors import InputError
from ..train.distributed.signals import ignore_late_requests

#: In the order of a project's life. Each is the function of its name in the module of its name.
COMMANDS = "tokenize data plan fetch train submit sweep speedrun status compare report concepts eval generate export"

app = typer.Typer(
    help="Pretrain language models with Next Concept Prediction.\n\nExample: ncp train tiny data.paths=shards/mine",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"ncp-pretrain {version('ncp-pretrain')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


for name in COMMANDS.split():
    app.command(name)(getattr(import_module(f".commands.{name}", __package__), name))


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    ignore_late_requests()
    try:
        app(prog_name="ncp")
    except InputError as error:
        if not error.reported_elsewhere:
            print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
