"""A run's rows in W&B. It is a copy of metrics.jsonl, so trouble with it never ends a run that has begun."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ...errors import InputError
from ...extras import needed
from ...redaction import redact
from ..folder import RunFolder
from ..recipe import TrainRecipe


class WandbLog:
    def __init__(self, recipe: TrainRecipe, folder: RunFolder, step: int, say: Callable[[str], None]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # which would go to a third party
        wandb = needed("wandb")
        self.say, self.wandb, about = say, wandb, folder.about()
        self.run: Any = None
        config = redact(recipe.sections())
        # W&B can upload the main script and the uncommitted diff, and either may be where a secret was written.
        code = {} if config == recipe.sections() else {"save_code": False}

        def start(**options: str) -> Any:
            arguments, sys.argv = sys.argv, redact(sys.argv)  # W&B records the command line.
            try:
                return wandb.init(
                    project=recipe.log.wandb_project,
                    entity=recipe.log.wandb_entity,
                    name=recipe.run.name,
                    id=about["id"],
                    resume="allow",
                    reinit="create_new",  # A run that the calling program has opened stays its own.
                    dir=folder.path,
                    config=config,
                    settings=wandb.Settings(console="off", **code),
                    **options,
                )
            finally:
                sys.argv = arguments

        try:
            self.run = start()
        except Exception as error:
            if not about["has_saved"]:
                raise InputError(f"W&B did not start: {error}. Log in, or set WANDB_MODE=offline.") from None
            say(f"W&B did not start ({error}). Its rows go to {folder.path / 'wandb'}, for `wandb sync`.")
        with self._surviving():
            self.run = self.run or start(mode="offline")
            self.run.define_metric("*", step_metric="step")
            # W&B drops rows whose step goes backwards, so its own counts repeated steps too, and ours is the axis.
            self.lead = max(about.get("repeated_steps", 0), self.run.step - step - 1)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Slurm's SIGTERM also ends W&B's helper process, just when the run must save."""
        try:
            yield
        except Exception as error:
            self.run = None
            self.say(f"W&B stopped ({error}). The run goes on, and metrics.jsonl has every row.")
            if self.wandb.run is None:  # A teardown would also end the calling program's own run.
                with suppress(Exception, SystemExit):  # Without it, W&B tries again at exit, with a traceback.
                    self.wandb.teardown()

    def record(self, row: dict[str, Any], is_whole: bool = True) -> None:
        if self.run is not None:
            with self._surviving():
                self.run.log(row, step=row["step"] + self.lead, commit=is_whole)

    def finish(self, failed: bool) -> None:
        if self.run is not None:
            with self._surviving():
                self.run.finish(exit_code=int(failed))
