"""The network, its decoding, and models on disk.

Names are imported on first use, so that reading a recipe does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import ModelConfig as ModelConfig
    from .drafter.loading import load_drafter as load_drafter
    from .drafter.speculation import Tally as Tally
    from .drafter.speculation import speculate as speculate
    from .inference.cache import Cache as Cache
    from .inference.generation import Sampling as Sampling
    from .inference.generation import generate as generate
    from .inference.text import TextModel as TextModel
    from .losses import Labels as Labels
    from .network import LanguageModel as LanguageModel
    from .storage.export import export_model as export_model
    from .storage.loading import load_model as load_model
    from .weights import new_model as new_model

_HOMES = {
    "Cache": "inference.cache",
    "Labels": "losses",
    "LanguageModel": "network",
    "ModelConfig": "config",
    "Sampling": "inference.generation",
    "Tally": "drafter.speculation",
    "TextModel": "inference.text",
    "export_model": "storage.export",
    "generate": "inference.generation",
    "load_drafter": "drafter.loading",
    "load_model": "storage.loading",
    "new_model": "weights",
    "speculate": "drafter.speculation",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
