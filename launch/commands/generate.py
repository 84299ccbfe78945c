import json
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from ...redaction import harmless
from ...settings import require
from .model_arguments import ComputeType, ModelName, TokenizerName, TrustCode

if TYPE_CHECKING:
    from ...model.inference.text import TextModel


def generate(
    model: ModelName,
    prompt: Annotated[list[str], typer.Option(metavar="TEXT", help="The text to continue. Repeat it for a batch.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="New tokens at most; EOS ends the text sooner.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Draw from the likeliest tokens that make up this probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes a sample repeatable.")] = None,
    draft: Annotated[
        str | None, typer.Option(metavar="RUN", help="A drafter trained on MODEL: the same text in fewer passes.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
    precision: ComputeType = None,
    tokenizer: TokenizerName = None,
    trust_code: TrustCode = False,
) -> None:
    """Continue a prompt, printing the text as it is written.

    Example: ncp generate runs/first --prompt "def main(" --max-tokens 64 --temperature 0.8
    """
    from ...model.drafter import speculation
    from ...model.inference import generation
    from ...model.inference.text import TextModel

    sampling = generation.Sampling(temperature, top_p)
    require(not any(re.search("[\ud800-\udfff]", each) for each in prompt), "--prompt is not UTF-8 text")
    require(top_p == 1 or temperature > 0, "--top-p needs a --temperature above 0")
    loaded = TextModel.load(model, precision=precision, tokenizer=tokenizer, draft=draft, trust_code=trust_code)
    rows = [loaded.encode(each) for each in prompt]
    if (longest := max(map(len, rows)) + max_tokens) > loaded.context:
        print(f"note: up to {longest:,} tokens, where the model was trained on {loaded.context:,}", file=sys.stderr)
    drawn = loaded.tokens(rows, max_tokens, sampling, seed)
    new: list[Iterable[int]] = (
        [(token for _, token in drawn)] if len(rows) == 1 else [*generation.by_row(drawn, len(rows))]
    )
    for text, tokens in zip(prompt, new, strict=True):
        (print_json if as_json else print_stream)(loaded, text, tokens)
    if (tally := loaded.tally).blocks:
        print(
            f"drafter: mean accepted length {tally.accepted_length:.2f} ({tally.tokens:,} tokens from "
            f"{tally.blocks:,} blocks); {speculation.speedup(loaded.model, rows, sampling, tally):.2f}x "
            "the speed of cached decoding",
            file=sys.stderr,
        )


def print_stream(loaded: "TextModel", prompt: str, tokens: Iterable[int]) -> None:
    """Prints the prompt, and then each new token as the iterator gives it."""
    _print_text(prompt)
    for piece in loaded.pieces(loaded.encode(prompt), tokens):
        _print_text(piece)
    print()


def print_json(loaded: "TextModel", prompt: str, tokens: Iterable[int]) -> None:
    ids = list(tokens)
    print(json.dumps({"prompt": prompt, "text": "".join(loaded.pieces(loaded.encode(prompt), ids)), "tokens": ids}))


def _print_text(text: str) -> None:
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)
