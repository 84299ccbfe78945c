"""Which spans of text does a model give the same code?"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...data.tokenize.documents import Selection, find_inputs
from ...model.inference.text import TextModel
from ...model.storage.loading import open_model
from ...settings import require
from ...train.datasets import dataset_of_run
from ..table import Table

#: Tokens shown before a span. A concept is made from states that have seen them.
CONTEXT = 8


@dataclass(frozen=True)
class Query:
    segment: int = 0
    #: Empty means the `top` most used.
    codes: Sequence[int] = ()
    top: int = 8
    examples: int = 6
    #: How much text to read.
    tokens: int = 100_000


def _text_windows(inputs: list[str], loaded: TextModel, most_tokens: int) -> Iterator[list[int]]:
    for source in find_inputs(inputs, Selection(), out="")[0]:
        for record in source.records():
            require(record.fault is None, f"{record.place}: {record.fault}")
            # Few tokens are over 32 characters long, so a huge document need not be encoded whole.
            ids = [*loaded.tokenizer.start_ids, *loaded.tokenizer.encode(record.text[: 32 * most_tokens])]
            yield from (ids[start : start + loaded.context] for start in range(0, len(ids), loaded.context))


@torch.no_grad()
def _find_codes(loaded: TextModel, windows: Iterable[list[int]], query: Query) -> dict[int, list[Any]]:
    """For each code, its spans as (distance, window, start)."""
    model, chunk, left = loaded.model, loaded.model.config.chunk, query.tokens
    found: dict[int, list[Any]] = {}
    for whole in windows:
        if len(window := whole[:left]) >= chunk:
            tokens = torch.tensor([window], device=model.embed.weight.device)
            concepts = model.hidden(model.embed(tokens))[1]
            assert concepts is not None
            codes, distances = (each[0, :, query.segment].tolist() for each in (concepts.codes, concepts.distances))
            for index, (code, distance) in enumerate(zip(codes, distances, strict=True)):
                found.setdefault(code, []).append((distance, window, index * chunk))
        if (left := left - len(window)) <= 0:
            break
    return found


def shared_codes(
    name: str | Path,
    query: Query,
    texts: list[str] | None = None,
    tokenizer: str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Reads `texts`, or else the run's held-out windows. The result is what `ncp concepts --json` prints."""
    stored = open_model(name, trust_code)
    config = stored.config
    require(config.has_concepts, f"{name} is a plain model, which has no concepts")
    require(0 <= query.segment < config.segments, f"--segment must be from 0 to {config.segments - 1}")
    require(all(0 <= code < config.codes for code in query.codes), f"--code must be from 0 to {config.codes - 1}")
    held_out = []
    if not texts:
        batch = dataset_of_run(stored, "give some with --text").held_out(0, 1)
        held_out = [tokens.tolist() for _, tokens, _ in batch.documents()]
    loaded = TextModel.load(stored.path, tokenizer=tokenizer)
    found = _find_codes(loaded, _text_windows(texts, loaded, query.tokens) if texts else held_out, query)
    require(found, f"there is no span of {config.chunk} tokens to look at; give more text with --text")

    def example(distance: float, window: list[int], start: int) -> dict[str, Any]:
        first = max(start - CONTEXT, 0)
        before, span = (
            loaded.tokenizer.decode(window[low:high], window[low - 1] if low else None)
            for low, high in ((first, start), (start, start + config.chunk))
        )
        return {"before": before, "span": span, "distance": distance}

    total, codes = sum(map(len, found.values())), []
    for code in query.codes or sorted(found, key=lambda code: (-len(found[code]), code))[: query.top]:
        spans = sorted(found.get(code, []), key=lambda span: span[0])
        # Evenly from the nearest to the farthest: the nearest alone would make any code look coherent.
        places = np.linspace(0, len(spans) - 1, min(query.examples, len(spans))).round().astype(int)
        examples = [example(*spans[place]) for place in places]
        codes.append({"code": code, "count": len(spans), "share": len(spans) / total, "examples": examples})
    return {"version": 1, "segment": query.segment, "spans": total, "codes_used": len(found), "codes": codes}


def spans_table(result: dict[str, Any]) -> Table:
    rows = []
    for code in result["codes"]:
        texts = [f"{each['before']}«{each['span']}»" for each in code["examples"]] or [""]
        rows.append([str(code["code"]), f"{code['share']:.1%}", texts[0]])
        rows += [["", "", text] for text in texts[1:]]
    title = f"Spans that share a code in segment {result['segment']}"
    caption = (
        f"{result['spans']:,} spans used {result['codes_used']} codes. Each is shown «marked», after its context; "
        "a code's examples go from its nearest span to its farthest."
    )
    return Table(title, ["code", "share", "span"], rows, caption)
