"""The command line: recipes in, jobs out."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .recipe import load_recipe

__all__ = ["load_recipe"]


def __getattr__(name: str) -> Any:
    """On first use, so that `ncp --help` stays instant."""
    if name != "load_recipe":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .recipe import load_recipe

    return load_recipe
