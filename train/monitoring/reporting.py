"""Where a run's numbers go: metrics.jsonl, the terminal or a log file, and W&B if the recipe names a project."""

import sys
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ...redaction import safe_text
from ..distributed.logs import for_log
from ..folder import RunFolder
from ..recipe import TrainRecipe
from .wandb_log import WandbLog


def say(text: str) -> None:
    """Print a message. During training, each line that does not go to a terminal gets the time and the rank."""
    text = safe_text(text)
    with suppress(OSError):  # Ctrl-C also ends a `tee` behind us, and the save must still happen
        print(text if sys.stdout.isatty() else for_log(text), flush=True)


class Reporter(ExitStack):
    """The first rank's. It draws a progress bar on a terminal, and prints plain lines anywhere else."""

    def __init__(self, recipe: TrainRecipe, folder: RunFolder, step: int, main_term: str) -> None:
        super().__init__()
        self.recipe, self.folder, self.term = recipe, folder, main_term
        self.wandb = self.bar = None
        if recipe.log.wandb_project:
            self.wandb = wandb = WandbLog(recipe, folder, step, say)
            self.push(lambda failure, *_: wandb.finish(failed=failure is not None))
        if sys.stdout.isatty():
            columns = MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}")
            self.bar = self.enter_context(Progress(*columns, refresh_per_second=2))
            self.task = self.bar.add_task("starting", total=recipe.train.steps, completed=step)

    def advance(self, step: int) -> None:
        if self.bar is not None:
            self.bar.update(self.task, completed=step)

    def add_scores(self, row: dict[str, Any], scores: dict[str, float]) -> None:
        """To a row that was recorded as not yet whole."""
        self.folder.add_to_row(row, scores)
        if self.wandb is not None:
            self.wandb.record({"step": row["step"], **scores})
        if scores:
            listed = "  ".join(f"{key.removeprefix('eval/')} {score:.4f}" for key, score in scores.items())
            say(f"step {row['step']}/{self.recipe.train.steps}  {listed}")

    def record(self, row: dict[str, Any], is_whole: bool = True) -> None:
        self.folder.append(row)
        if self.wandb is not None:
            self.wandb.record(row, is_whole)
        step, steps = row["step"], self.recipe.train.steps
        left = timedelta(seconds=round((steps - step) * row["tokens"] / step / row["tokens_per_s"]))
        text = f"loss {row[f'loss/{self.term}']:.4f}  {row['tokens_per_s']:,.0f} tokens/s  MFU {row['mfu']:.1%}"
        text += f"  {left} left" + (f"  {row['skipped_steps']} skipped" if row["skipped_steps"] else "")
        if self.bar is not None:
            self.bar.update(self.task, description=text)
        else:
            say(f"step {step}/{steps}  {text}")
        if (held_out := row.get(f"val/{self.term}")) is not None:
            say(f"step {step}/{steps}  held-out loss {held_out:.4f}")
