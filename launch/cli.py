"""The `ncp` command. Commands import what is heavy when they run, so that `--help` is instant."""

import faulthandler
import os
import sys
import traceback
from importlib import import_module
from typing import Annotated

import typer

from ..errors import DEBUG_VARIABLE, InputError, is_debugging
from ..redaction import safe_text
from ..train.distributed.logs import stamped
from ..train.distributed.signals import ignore_late_requests
from ..train.out_of_memory import explaining_out_of_memory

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
    debug: Annotated[
        bool, typer.Option("--debug", help=f"Show tracebacks and NCCL's log, as {DEBUG_VARIABLE}=1 does.")
    ] = False,
) -> None:
    if debug or is_debugging():
        os.environ[DEBUG_VARIABLE] = "1"
        os.environ.setdefault("NCCL_DEBUG", "INFO")


for name in COMMANDS.split():
    app.command(name)(getattr(import_module(f".commands.{name}", __package__), name))


def _report(text: str) -> None:
    """Print to standard error. In a log that several ranks share, each line gets the time and the rank."""
    text = safe_text(text)
    is_shared = os.environ.get("RANK", "").isdecimal() and not sys.stderr.isatty()
    print(stamped(text, int(os.environ["RANK"])) if is_shared else text, file=sys.stderr)


def _traceback(error: BaseException) -> str:
    """Return the traceback with the errors that led to this one, which messages hide with `from None`."""
    link: BaseException | None = error
    while link is not None:
        link.__suppress_context__, link = False, link.__context__
    return "".join(traceback.format_exception(error)).rstrip()


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    faulthandler.enable(2)  # a crash in native code then shows Python's stack
    ignore_late_requests()
    try:
        with explaining_out_of_memory("Choose a smaller model, batch or context"):
            app(prog_name="ncp")
    except (InputError, OSError) as error:
        if is_debugging():
            _report(_traceback(error))
        if not getattr(error, "reported_elsewhere", False):
            _report(f"error: {error}")
        sys.exit(2)
    except Exception as error:
        _report(_traceback(error))
        sys.exit(1)
