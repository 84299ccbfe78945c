from ...redaction import safe_print
from .arguments import Overrides, RecipeName

LOCAL_KEYS = ("launch.nproc=", "launch.cpu_nproc=")


def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train a model, on every GPU of this machine. Ctrl-C saves and stops; the same command resumes.

    Given a run folder, it resumes that run with its own recipe.

    Example: ncp train tiny data.paths=shards/mine run.dir=runs/first
    """
    from ..local import become_ranks, is_worker
    from ..recipe import load_recipe

    loaded = load_recipe(recipe, overrides or [])
    for_slurm = [text for text in overrides or [] if text.startswith("launch.") and not text.startswith(LOCAL_KEYS)]
    if for_slurm and not is_worker():
        safe_print(f"{' '.join(for_slurm)}: only ncp submit uses this, and ncp train runs on this machine alone.")
    from ...train import loop
    from ..endings import ending_of

    ending = ending_of(loaded)
    if not is_worker():
        ending.check(loaded)
    become_ranks(loaded.launch, ["train", recipe, *(overrides or [])])
    if loop.train_with_outcome(loaded).is_finished:
        ending.report(loaded)
