"""The whole language model."""

from typing import NamedTuple

from torch import Tensor, nn

from ..kernels.cross_entropy import head_loss
from .concepts import ConceptModel, Concepts
from .config import ModelConfig
from .decoder import Decoder
from .inference.cache import Cache
from .losses import Labels, Losses, concept_losses
from .multi_token import MultiToken
from .stack import Stack, States, Taps


class Output(NamedTuple):
    """With labels it has the losses alone, since whole logits are then never formed; without, all but them."""

    logits: Tensor
    concepts: Concepts | None
    losses: Losses | None


class Head(nn.Linear):
    """Gives logits, or with targets the loss directly."""

    def forward(  # type: ignore[override]
        self, hidden: Tensor, targets: Tensor | None = None, z_weight: float = 0.0
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        if targets is None:
            return super().forward(hidden)
        total, ntp, z = head_loss(hidden.flatten(0, 1), self.weight, targets.flatten(), z_weight)
        return total, ntp.view(targets.shape), z.view(targets.shape)


class LanguageModel(nn.Module):
    """Built with empty weights: `new_model` and `load_model` fill them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        config.check()
        self.config = config
        self.embed = nn.Embedding(config.vocab, config.width)
        self.encoder = Stack(config, config.encoder_layers) if config.has_concepts else None
        self.concepts = ConceptModel(config) if config.has_concepts else None
        self.decoder = Decoder(config)
        self.head = Head(config.width, config.vocab, bias=False)
        self.mtp = MultiToken(config) if config.mtp else None

    def hidden(self, embedded: Tensor, taps: Taps | None = None) -> tuple[Tensor, Concepts | None]:
        if self.encoder is None or self.concepts is None:
            return self.decoder(States(embedded, []), None, taps=taps), None
        encoded = self.encoder(embedded)
        concepts = self.concepts(encoded)  # pooled, quantised, forecast
        return self.decoder(encoded, concepts.signals, taps=taps), concepts

    def forward(self, tokens: Tensor, labels: Labels | None = None, z_weight: float = 0.0) -> Output:
        embedded = self.embed(tokens)
        hidden, concepts = self.hidden(embedded)
        if labels is None:
            return Output(self.head(hidden), concepts, None)
        ncp, vq = (None, None) if concepts is None else concept_losses(concepts, labels, self.config.chunk)
        head, ntp, z = self.head(hidden, labels.targets, z_weight)
        mtp = None if self.mtp is None else self.head(self.mtp(hidden, embedded), labels.targets_after_next())[0]
        return Output(None, None, Losses(head, ntp, z, ncp, vq, mtp))  # type: ignore[arg-type]

    def extend(self, cache: Cache, tokens: Tensor, counts: list[int] | None = None, taps: Taps | None = None) -> Tensor:
        """Appends the first counts[b] tokens of each row to the cache, and returns the hidden states.

        `head` turns those that are wanted into logits. States past a row's count mean nothing.
        """
        cache.advance(tokens, counts)
        embedded = self.embed(tokens)
        if self.encoder is None or self.concepts is None:
            return self.decoder(States(embedded, []), None, cache.decoder, taps)
        encoded = self.encoder(embedded, cache.encoder)
        return self.decoder(encoded, cache.signals(self.concepts, encoded), cache.decoder, taps)
