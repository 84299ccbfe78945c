from pathlib import Path
from typing import Annotated

import typer

from .arguments import Overrides


def speedrun(
    hours: Annotated[float, typer.Option(metavar="H", help="The budget, in hours of this whole machine.")],
    overrides: Overrides = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT_OR_SHARDS", help="In place of FineWeb-Edu, which is downloaded. Repeatable."),
    ] = None,
    price: Annotated[float | None, typer.Option(metavar="P", help="Of an hour, to print the cost.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Measure the machine, print the plan and stop.")] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or one to go on in.")] = Path("runs/speedrun"),
) -> None:
    """Find out whether NCP helps, by the largest fair experiment that fits the hours. The same command resumes.

    Example: ncp speedrun --hours 8 --price 2.5
    """
    from ..speedrun import speedrun as whole

    if not whole.speedrun(hours, data or [], overrides or [], out.expanduser().absolute(), price, dry_run):
        raise typer.Exit(1)
