"""Trains a few rows of a frozen embedding and head, so that LoRA can learn tokens that its base never saw.

A base's reserved tokens often have identical rows, so no update of the blocks can tell a stop token from the others.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.cross_entropy import head_loss
from ...model.documents import sent
from ...model.network import Head, LanguageModel
from ...model.parameters import constant, parameter
from ...model.storage.adapted import TOKEN_UPDATES


@cache
def _ids_on(ids: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # benchmarks and training share the cached tensor
        return sent(torch.tensor(ids, device="cpu"), device)


class _Embedding(nn.Embedding):
    ids: tuple[int, ...]

    def forward(self, tokens: Tensor) -> Tensor:
        embedded, updates = super().forward(tokens), getattr(self, TOKEN_UPDATES)
        return embedded + (tokens[..., None] == _ids_on(self.ids, tokens.device)).to(updates.dtype) @ updates


class _Head(Head):
    ids: tuple[int, ...]

    def forward(  # type: ignore[override]
        self, hidden: Tensor, targets: Tensor | None = None, z_weight: float = 0.0
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        updates = getattr(self.tied_to[0] if "tied_to" in vars(self) else self, TOKEN_UPDATES)
        weight = self.weight.index_add(0, _ids_on(self.ids, hidden.device), updates)
        if targets is None:
            return F.linear(hidden, weight)
        total, ntp, z = head_loss(hidden.flatten(0, 1), weight, targets.flatten(), z_weight)
        return total, ntp.view(targets.shape), z.view(targets.shape)


def train_token_rows(model: LanguageModel, ids: list[int]) -> None:
    """Add a trained update, which starts at zero, to these tokens' rows of the embedding and the head."""
    for module, kind in (model.embed, _Embedding), (model.head, _Head):
        module.__class__ = kind
        vars(module)["ids"] = tuple(ids)
        if module is model.embed or not model.config.tie_embeddings:
            updates = parameter(len(ids), model.config.width, init=constant(0), decay=False)
            module.register_parameter(TOKEN_UPDATES, updates)
