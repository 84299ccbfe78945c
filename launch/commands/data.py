"""`ncp data`: what a recipe will read."""

from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer

from ...errors import InputError
from ...redaction import harmless, safe_print

if TYPE_CHECKING:
    from ...data.pairs.pairs import Pairs
    from ...data.shards.corpus import Corpus


def data(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A bundled recipe's name, or a path.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]", help="Changes to the recipe.")
    ] = None,
    step: Annotated[int | None, typer.Option(min=1, help="Show the batch of this training step.")] = None,
    row: Annotated[list[int] | None, typer.Option(min=0, help="Show only this row of it, in full. Repeatable.")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens to show from the start of each row.")] = 64,
) -> None:
    """Show a recipe's sources, tokens and epochs, or the decoded batch of one step.

    Example: ncp data runs/mine/recipe.yaml --step 1200
    """
    from ...data.pairs.pairs import Pairs
    from ...data.shards.corpus import Corpus
    from ...train.datasets import as_it_would_start, dataset_of
    from ..recipe import load_recipe

    if row and step is None:
        raise InputError("--row needs --step")
    loaded = as_it_would_start(load_recipe(recipe, overrides or [], run_code=False))
    steps, batch_size = loaded.train.steps, loaded.train.batch_size
    if step is not None and step > steps:
        raise InputError(f"--step {step} is past the end of the run, which has {steps:,} steps")
    if row and max(row) >= batch_size:
        raise InputError(f"--row {max(row)} is past the end of the batch, whose last row is {batch_size - 1}")

    corpus = dataset_of(loaded)
    assert isinstance(corpus, Corpus | Pairs)
    if step is None:
        tokenizer = corpus.tokenizer.name if isinstance(corpus, Pairs) else corpus.tokenizer
        safe_print(f"{steps:,} steps of {batch_size:,} windows; tokenizer: {tokenizer or 'not named'}")
        safe_print(*corpus.summary(loaded.data_position(steps) + batch_size), sep="\n")
    elif isinstance(corpus, Pairs):
        _show_pairs(corpus, loaded.data_position(step), row or list(range(batch_size)), None if row else tokens)
    else:
        shown = corpus.seq_len if row else tokens
        _show_rows(corpus, loaded.data_position(step), row or list(range(batch_size)), shown)


def _show_rows(corpus: "Corpus", position: int, rows: list[int], shown: int) -> None:
    from ...data.tokenize.tokenizer_files import load_tokenizer

    tokenizer = load_tokenizer(corpus.tokenizer) if corpus.tokenizer else None
    windows = [corpus.window(position + row) for row in rows]
    for row, window, ids in zip(rows, windows, corpus.read(windows).tokens.tolist(), strict=True):
        # Few distinct ids mark the runs of repeated text that are a common cause of spikes.
        safe_print(
            f"row {row}  source {corpus.source_names[window.source]}  {window.shard.path}  "
            f"token {window.start:,}  distinct ids {len(set(ids)) / len(ids):.0%}"
        )
        start = ids[:shown]
        text = tokenizer.decode(start) if tokenizer else " ".join(map(str, start))
        print(f"{indent(harmless(text), '    ')}{' ...' if shown < len(ids) else ''}\n")


def _show_pairs(pairs: "Pairs", position: int, rows: list[int], shown: int | None) -> None:
    for row in rows:
        source, (ids, cut, *_) = pairs.pair(position + row)
        safe_print(f"row {row}  source {pairs.source_names[source]}  {len(ids):,} tokens")
        for name, part, previous in ("prompt", ids[:cut], None), ("response", ids[cut:], int(ids[cut - 1])):
            text = pairs.tokenizer.decode(part[:shown].tolist(), previous)
            print(f"    {name}: {text!r}{' ...' if shown and shown < len(part) else ''}")
