"""The whole language model."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.backend import widen
from ..kernels.cross_entropy import head_loss
from ..settings import require
from .concepts import ConceptModel, Concepts
from .config import ModelConfig
from .decoder import Decoder
from .losses import Labels, Losses, concept_losses
from .multi_token import MultiToken
from .parameters import declarations, declare, normal
from .parts import Activations, AddedLoss, build_part, shaped
from .sequence import SequenceView, WholeRows
from .stack import Stack, States, Taps

if TYPE_CHECKING:
    from .inference.cache import Cache


class Prediction(NamedTuple):
    logits: Tensor
    #: None in a plain model.
    concepts: Concepts | None


class Head(nn.Linear):
    """Gives logits, or with targets the loss directly."""

    def __init__(self, config: ModelConfig, embed: nn.Embedding) -> None:
        super().__init__(config.width, config.vocab, bias=False)
        declare(self.weight, normal(config.matrix_std))
        if config.tie_embeddings:
            del self.weight
            self.tied_to = [embed]  # in a list, so that it is no child of this module

    def __getattr__(self, name: str) -> Any:
        """A tied weight is looked up at each use. So it has one owner, and stays tied when that one is sharded."""
        if name == "weight" and "tied_to" in vars(self):
            return self.tied_to[0].weight
        return super().__getattr__(name)

    def forward(  # type: ignore[override]
        self, hidden: Tensor, targets: Tensor | None = None, z_weight: float = 0.0
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        if targets is None:
            return super().forward(hidden)
        total, ntp, z = head_loss(hidden.flatten(0, 1), self.weight, targets.flatten(), z_weight)
        return total, ntp.view(targets.shape), z.view(targets.shape)


class LanguageModel(nn.Module):
    """An NCP model, or without concepts a plain one. It is built empty: `new_model` and `load_model` fill it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        config.check()
        self.config = config
        self.embed = nn.Embedding(config.vocab, config.width)
        declare(self.embed.weight, normal(config.matrix_std), decay=False)
        self.encoder = Stack(config, "encoder") if config.has_concepts else None
        self.concepts = ConceptModel(config) if config.has_concepts else None
        self.decoder = Decoder(config)
        self.head = Head(config, self.embed)
        self.mtp = MultiToken(config) if config.mtp else None
        for name in config.added_losses:
            require(
                not hasattr(nn.ModuleDict(), name), f"model.parts.{name}: PyTorch uses that name, so choose another"
            )
        self.added_losses = nn.ModuleDict({name: build_part(config, name, AddedLoss) for name in config.added_losses})
        declarations(self)

    def hidden(
        self, embedded: Tensor, taps: Taps | None = None, sequence: SequenceView | None = None
    ) -> tuple[Tensor, Concepts | None]:
        sequence = sequence or WholeRows(embedded.shape[1], embedded.device)
        if self.encoder is None or self.concepts is None:
            return self.decoder(States(embedded, []), None, sequence.decoder, taps), None
        encoded = self.encoder(embedded, sequence.encoder)
        concepts, signals = sequence.concepts(self.concepts, encoded)  # pooled, quantised, forecast
        return self.decoder(encoded, signals, sequence.decoder, taps), concepts

    def forward(
        self, tokens: Tensor, labels: Labels | None = None, z_weight: float = 0.0, rows: WholeRows | None = None
    ) -> Prediction | Losses:
        """With labels it gives the losses, for which whole logits are never formed.

        Tokens and labels are whole rows. Where `rows` is one rank's piece of them, the results are for that piece.
        """
        rows = rows or WholeRows(tokens.shape[1], tokens.device)
        embedded = self.embed(rows.own(tokens))
        hidden, concepts = self.hidden(embedded, None, rows)
        if labels is None:
            return Prediction(self.head(hidden), concepts)
        sums = {} if concepts is None else concept_losses(concepts, labels, self.config.chunk, rows)
        head, ntp, z = self.head(hidden, rows.own(labels.targets), z_weight)
        if self.mtp is not None:
            sums["mtp"] = self.head(self.mtp(hidden, embedded, rows), rows.own(labels.targets_after_next()))[0]
        if self.added_losses:  # they get whole rows, as they may look along them
            activations = Activations(tokens, rows.whole(hidden), concepts and concepts.map(rows.whole))  # type: ignore[arg-type]
        for name, loss in self.added_losses.items():
            counted = labels.counted(str(loss.per), self.config.chunk)
            values = widen(shaped(loss(activations), counted.shape, loss)).where(counted, 0)
            sums[name] = (rows.own_pairs if loss.per == "forecast" else rows.own)(values).sum()
        return Losses(head, ntp, z, sums)

    def extend(
        self, cache: "Cache", tokens: Tensor, counts: list[int] | None = None, taps: Taps | None = None
    ) -> Tensor:
        """Appends the first counts[b] tokens of each row to the cache, and returns the hidden states.

        `head` turns those that are wanted into logits. States past a row's count mean nothing.
        """
        pieces = list(cache.read(self, tokens, counts, taps))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
