"""Arguments that several commands share."""

from typing import Annotated

import typer

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A bundled recipe's name, a YAML file, or a run folder.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as optim.lr=1e-3."),
]
TrustRecipe = Annotated[
    bool, typer.Option("--trust-code", help="Run the code that a run folder, or the model to start from, brings.")
]


def with_trust(overrides: list[str] | None, trust_code: bool) -> list[str]:
    """Return the overrides, with the key that extends --trust-code to the model that the run starts from."""
    return [*(overrides or []), *(["train.trust_code=true"] if trust_code else [])]
