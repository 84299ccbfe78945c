import json
from typing import Annotated

import typer

from .model_arguments import ModelName, TokenizerName, TrustCode


def concepts(
    model: ModelName,
    text: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Files or folders to read in place of the run's held-out text. Repeatable."),
    ] = None,
    segment: Annotated[int, typer.Option(min=0, help="Each segment of a concept has its own codebook.")] = 0,
    code: Annotated[list[int] | None, typer.Option(min=0, help="Show this code. Repeatable.")] = None,
    top: Annotated[int, typer.Option(min=1, help="Without --code, show this many of the most used.")] = 8,
    examples: Annotated[int, typer.Option(min=1, help="Spans to show for each code.")] = 6,
    tokens: Annotated[int, typer.Option(min=1, help="Read at most this many tokens.")] = 100_000,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    tokenizer: TokenizerName = None,
    trust_code: TrustCode = False,
) -> None:
    """Show the spans of text that share a code.

    Example: ncp concepts runs/first --segment 1 --top 4
    """
    from ...analysis.eval.concept_spans import Query, shared_codes, spans_table

    result = shared_codes(model, Query(segment, code or (), top, examples, tokens), text, tokenizer, trust_code)
    print(json.dumps(result, indent=1) if as_json else spans_table(result).text())
