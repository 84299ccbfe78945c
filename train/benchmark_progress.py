"""Records in run.json which step still needs its benchmarks, so that the same command finishes interrupted ones."""

from .folder import RunFolder

#: If a step's benchmarks have killed the process this many times, training goes on without their scores.
MOST_CRASHES = 2


def begin(folder: RunFolder, step: int) -> None:
    """Mark a step as unscored. The attempt counts as a crash until `record` is called."""
    about = folder.about()
    crashes = about.get("scoring_crashes", 0) if about.get("unscored") == step else 0
    folder.describe(unscored=step, scoring_crashes=crashes + 1)


def record(folder: RunFolder, unscored: int | None) -> None:
    """Record which step is unscored, if any, with no crash counted against it."""
    folder.describe(unscored=unscored, scoring_crashes=0)


def is_pending(folder: RunFolder, step: int, last_step: int, has_benchmarks: bool) -> bool:
    """Return True if a run that resumes at `step` must score it first. Otherwise clear any mark that is left."""
    about = folder.about()
    if about.get("unscored") is None:
        return False
    gives_up = step < last_step and about.get("scoring_crashes", 0) >= MOST_CRASHES
    if about["unscored"] == step and has_benchmarks and not gives_up:
        return True
    record(folder, None)
    return False
