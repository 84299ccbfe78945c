import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer


def status(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Runs, sweeps, speedruns, or folders that hold them.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON: a list with an object for each run.")] = False,
) -> None:
    """Say whether runs are running, queued, paused, failed or finished, and how far they have come.

    Example: ncp status runs
    """
    from ...analysis.table import printable
    from ...redaction import redact
    from ..status import Queue, status_table, statuses

    queue = Queue()
    found = statuses(runs, queue)
    if as_json:
        print(json.dumps(redact([asdict(each) for each in found]), indent=1))
    else:
        errors = (f"\n{printable(each.path)}: {printable(each.error)}" for each in found if each.error)
        print(status_table(found).text(), *errors, sep="\n")
    if queue.trouble:
        print(printable(queue.trouble), file=sys.stderr)
