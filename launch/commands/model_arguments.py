"""Arguments of the commands that take a trained model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Precision(StrEnum):
    float32 = "float32"
    bf16 = "bf16"


ModelName = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A run, a checkpoint, a model folder, or OWNER/NAME[@REVISION] on the Hub."),
]
TokenizerName = Annotated[
    str | None, typer.Option(metavar="NAME_OR_FILE", help="The tokenizer, for a model that records none.")
]
ComputeType = Annotated[
    Precision | None, typer.Option(help="The type to compute in; by default bf16 on a GPU and float32 on a CPU.")
]
Suites = Annotated[
    list[str] | None, typer.Option(metavar="NAME_OR_FILE", help="A suite: maths, code, choice, or a file. Repeatable.")
]
Tasks = Annotated[
    list[str] | None, typer.Option(metavar="NAME_OR_FILE", help="An lm-eval task or group, or its file. Repeatable.")
]
TaskFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="A folder of more lm-eval tasks, to use by name.")]
RunCode = Annotated[
    bool, typer.Option("--run-code", help="Allow tasks that run what the model writes, with your rights.")
]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the code that a model with parts of its own brings with it.")
]
