"""The sizes and switches of a model. Plain OLMo-3 and every ablation are settings of it."""

import math
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from ..settings import at_least, at_most, checked, one_of, positive, require

#: The keys of `model.parts` that replace a part. Any other key names an added loss.
ROLES = ("block", "pooling", "quantiser", "forecast")
_OWN_TERMS = ("ntp", "z", "ncp", "vq", "mtp", "total")
#: These limits are far above any real model. They stop a slip of the keys before it exhausts the memory.
MOST_LAYERS, MOST_SIZE = 1024, 2**24


@dataclass
class YarnConfig:
    #: How many times longer the context is than the one first trained on.
    factor: float = 8.0
    #: The context first trained on.
    original_length: int = 8192
    #: Frequencies that turn more often than this within the original context are kept.
    beta_fast: float = 32.0
    #: Frequencies that turn less often than this are slowed by the whole factor.
    beta_slow: float = 1.0
    #: Multiplies queries and keys; null means 0.1 ln(factor) + 1.
    attention_factor: float | None = None
    #: The concepts first trained on, for the concept stack; null means `original_length` / `model.chunk`.
    concept_length: int | None = None


@dataclass
class Llama3RopeConfig:
    #: How many times slower the slow frequencies become.
    factor: float = 8.0
    #: The context first trained on.
    original_length: int = 8192
    #: Frequencies that turn less often than this within the original context are slowed by the whole factor.
    slow_turns: float = 1.0
    #: Frequencies that turn more often than this are kept.
    fast_turns: float = 4.0


@dataclass
class PartConfig:
    #: A Python file. In a recipe or a sweep file, a relative path starts at that file's folder.
    file: str = field(default="", compare=False)
    #: A class in it that extends one of `ncp.model.parts`, or `ncp.model.block.Block`.
    class_name: str = ""
    #: Values for the fields of that class's `Options`.
    options: dict[str, Any] = field(default_factory=dict)
    #: Of the file's content; null takes the file as it is. Type the new one to resume a run with changed code.
    digest: str | None = None

    def checked_options(self, schema: type, name: str) -> Any:
        require(is_dataclass(schema), f"{self.class_name}.Options must be a dataclass")
        return checked(schema, self.options, f"model.parts.{name}.options")


@dataclass
class ModelConfig:
    #: Number of token ids; null takes it from the manifest of the shards.
    vocab_size: int | None = None
    #: Size of every token and concept state.
    width: int = 4096
    #: Attention heads.
    heads: int = 32
    #: Inner size of the feed-forward layers.
    ffn_width: int = 11008
    #: Token layers before the concept stack; 0 in a plain model.
    encoder_layers: int = 16
    #: Layers that work on concepts; 0 in a plain model.
    concept_layers: int = 8
    #: Token layers after the concept stack; all the layers of a plain model.
    decoder_layers: int = 16
    #: `none`, `within` (each stack mixes its own history) or `all` (stacks also read each other).
    routes: str = "all"
    #: How code scores become a forecast: `softmax` (the paper) or `raw_logits` (the released weights).
    merge: str = "softmax"
    #: Queries and keys are normalised `per_head`, over the `full` width as in OLMo-3, or not at all (`none`).
    qk_norm: str = "per_head"
    #: Tokens pooled into one concept.
    chunk: int = 4
    #: Parts of a concept that are quantised on their own.
    segments: int = 32
    #: Codes for each segment.
    codes: int = 128
    #: Earlier positions that a windowed layer sees; null for no windows. OLMo-3's "4096" is 4095 here.
    window: int | None = 4096
    #: Every this many layers of a stack, one sees the whole past.
    full_attention_every: int = 4
    #: Whether a stack's last layer always sees the whole past; null means in plain models only.
    last_layer_full: bool | None = None
    #: Base of the rotary frequencies.
    rope_base: float = 500_000.0
    #: YaRN context extension, applied to the full-attention layers only.
    yarn: YarnConfig | None = None
    #: Add a block that predicts the token after the next, as an auxiliary loss. It is used in training only.
    mtp: bool = False
    #: Epsilon of every norm.
    norm_eps: float = 1e-6
    #: Deviation of all initial matrices (OLMo-3: 0.02); null scales it with width and depth, as NCP does.
    init_std: float | None = None
    #: Heads of keys and values, each shared by a group of query heads; null means `heads`.
    kv_heads: int | None = None
    #: Size of each attention head; null means `width` / `heads`.
    head_dim: int | None = None
    #: Normalise the input of attention and of the feed-forward, as Llama does, and not their output.
    pre_norm: bool = False
    #: Give queries, keys and values a bias, as Qwen2 does.
    qkv_bias: bool = False
    #: Use the embedding as the output head too.
    tie_embeddings: bool = False
    #: Llama 3's scaling of the rotary frequencies, in all layers.
    llama3_rope: Llama3RopeConfig | None = None
    #: Routes and concepts start by doing nothing, and work relative to the stream's size. [A graft](graft.md) sets it.
    grafted: bool = False
    #: `olmo2` or `qwen2`: the type of folder that the model came from, where its settings do not decide an export's.
    export_type: str | None = None
    #: [Your own](extending.md) `block`, `pooling`, `quantiser` or `forecast`. Any other name adds a loss of that name.
    parts: dict[str, PartConfig] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ModelConfig":
        unknown = ", ".join(sorted(values.keys() - {each.name for each in fields(cls)}))
        require(not unknown, f"the stored model has options that this release does not implement: {unknown}")
        config = cls(**values)
        config.yarn = YarnConfig(**values["yarn"]) if config.yarn else None
        if config.yarn and config.has_concepts and "concept_length" not in values["yarn"]:
            config.yarn.concept_length = config.yarn.original_length  # as models were trained that lack this key
        config.llama3_rope = Llama3RopeConfig(**values["llama3_rope"]) if config.llama3_rope else None
        config.parts = {name: PartConfig(**part) for name, part in values.get("parts", {}).items()}
        return config

    @property
    def added_losses(self) -> list[str]:
        return sorted(self.parts.keys() - set(ROLES))

    def without_added_losses(self) -> "ModelConfig":
        """Only training uses them, so a trained model opens without their code."""
        return replace(self, parts={name: part for name, part in self.parts.items() if name in ROLES})

    @property
    def matrix_std(self) -> float:
        """The deviation of a matrix's first values: the "small init" of Nguyen and Salazar, as NCP has it."""
        return self.init_std or math.sqrt(2 / (5 * self.width))

    @property
    def output_std(self) -> float:
        """The same for a matrix that writes to the residual stream, scaled by depth as in GPT-2."""
        return self.init_std or self.matrix_std / math.sqrt(2 * self.layers)

    @property
    def vocab(self) -> int:
        require(self.vocab_size is not None, "model.vocab_size is not set, and no shard manifest gives it")
        return self.vocab_size or 0

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_value_heads * self.head_size

    @property
    def has_concepts(self) -> bool:
        return self.concept_layers > 0

    @property
    def routes_across(self) -> bool:
        return self.routes == "all" and self.has_concepts

    @property
    def layers(self) -> int:
        return self.encoder_layers + self.concept_layers + self.decoder_layers

    def windows(self, stack: str) -> list[int | None]:
        """Each layer's window in the `encoder`, `concepts`, `decoder` or `mtp` stack; None for the whole past."""
        encoder, decoder = self.encoder_layers, self.decoder_layers
        if self.grafted and stack in ("encoder", "decoder"):  # their layers keep the windows that they had as one stack
            whole = self._windows(encoder + decoder)
            return whole[:encoder] if stack == "encoder" else whole[encoder:]
        depths = {"encoder": encoder, "concepts": self.concept_layers, "decoder": decoder}
        return [None] * self.mtp if stack == "mtp" else self._windows(depths[stack])

    def _windows(self, depth: int) -> list[int | None]:
        last_full = not self.has_concepts if self.last_layer_full is None else self.last_layer_full
        return [
            None if layer % self.full_attention_every == 0 or (last_full and layer == depth) else self.window
            for layer in range(1, depth + 1)
        ]

    def check(self) -> None:
        at_least("model", self, 1, "vocab_size", "width", "heads", "ffn_width", "decoder_layers", "window")
        at_least("model", self, 1, "chunk", "segments", "codes", "full_attention_every", "kv_heads", "head_dim")
        at_least("model", self, 0, "encoder_layers", "concept_layers")
        at_most("model", self, MOST_LAYERS, "encoder_layers", "concept_layers", "decoder_layers")
        at_most("model", self, MOST_SIZE, "vocab_size", "width", "ffn_width", "chunk", "segments", "codes")
        at_most("model", self, 2**16, "heads", "head_dim")
        positive("model", self, "rope_base", "norm_eps", "init_std")
        one_of("model.routes", self.routes, "none", "within", "all")
        one_of("model.merge", self.merge, "softmax", "raw_logits")
        one_of("model.qk_norm", self.qk_norm, "per_head", "full", "none")
        one_of("model.export_type", self.export_type or "olmo2", "olmo2", "qwen2")
        require(
            self.head_dim or self.width % (2 * self.heads) == 0,
            f"model.width ({self.width}) must be model.heads ({self.heads}) times an even head size",
        )
        require(self.head_size % 2 == 0, f"model.head_dim ({self.head_dim}) must be even")
        require(
            self.heads % self.key_value_heads == 0,
            f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})",
        )
        if self.has_concepts:
            require(self.encoder_layers, "model.encoder_layers must be at least 1 in a model with concept layers")
            require(
                self.width % self.segments == 0,
                f"model.width ({self.width}) must be a multiple of model.segments ({self.segments})",
            )
        else:
            require(
                self.encoder_layers == 0,
                "with model.concept_layers=0 the model is the decoder alone: "
                f"set model.encoder_layers=0 model.decoder_layers={self.layers}",
            )
        for name, part in self.parts.items():
            require(part.file and part.class_name, f"model.parts.{name} needs a file and a class_name")
            require(
                name.isidentifier() and name not in _OWN_TERMS, f"model.parts.{name}: a loss needs a name of its own"
            )
            require(self.has_concepts or name not in ROLES[1:], f"model.parts.{name} needs a model with concepts")
        if (scaling := self.llama3_rope) is not None:
            at_least("model.llama3_rope", scaling, 1, "factor", "original_length")
            require(0 < scaling.slow_turns < scaling.fast_turns, "model.llama3_rope needs 0 < slow_turns < fast_turns")
            require(self.yarn is None, "model.yarn and model.llama3_rope both scale the frequencies: set one to null")
        if self.yarn is not None:
            at_least("model.yarn", self.yarn, 1, "factor", "original_length", "concept_length")
            positive("model.yarn", self.yarn, "beta_fast", "beta_slow", "attention_factor")
