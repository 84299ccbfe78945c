from pathlib import Path
from typing import Annotated

import typer

from ...redaction import safe_print
from .model_arguments import ModelName, Precision, TokenizerName, TrustCode

READERS = {
    "ncp_olmo3": "the released NCP-ArchPreview format, which the authors' runtime reads too",
    "ncp_pretrain": "our own format, which transformers reads with trust_remote_code=True",
}


def export(
    model: ModelName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    precision: Annotated[
        Precision | None, typer.Option(help="Convert the weights; by default they keep their type.")
    ] = None,
    tokenizer: TokenizerName = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a model as safetensors, with its config, tokenizer and model card.

    Example: ncp export runs/first --out exports/first --precision bf16
    """
    from ...model.storage.export import export_model
    from ...train.datasets import consumed_by_older_run

    done = export_model(model, out, precision, tokenizer, trust_code=trust_code, reconstruct=consumed_by_older_run)
    kind = READERS.get(done.model_type, f"transformers' own format for {done.model_type}")
    safe_print(f"Wrote {out}: {done.bytes / 1e6:,.1f} MB of {done.dtype} in {kind}.")
    if not done.has_tokenizer:
        print("It has no tokenizer, because the model records none; --tokenizer adds one.")
