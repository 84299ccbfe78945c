"""A Next Concept Prediction model in plain PyTorch (arXiv 2609.10715), for transformers.

Every export carries a copy of this file, which needs nothing of ncp-pretrain. It is also the reference that the fast
model is tested against: read `NCPForCausalLM.forward` first.

    tokens -> encoder -> mean of each chunk -> concept stack -> forecast of the next concept
                 |                                                   |
                 +----------------------> decoder <------------------+-> logits

A plain model is the decoder alone. B is the batch, T the length, M the number of concepts and D the width.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import cached_file

#: The `model` section of a recipe.
Settings = SimpleNamespace
#: transformers has renamed it.
CACHE = "cache" if "cache" in {each.name for each in fields(CausalLMOutputWithPast)} else "past_key_values"
RENAMING = "as_ncp_pretrain.json"


class NCPConfig(PretrainedConfig):
    model_type = "ncp_pretrain"
    keys_to_ignore_at_inference: ClassVar[list[str]] = [CACHE]


def at(values: Tensor, places: Tensor) -> Tensor:
    """values[b, places[b, ...]]. A place that does not exist belongs to padding, and gets any value."""
    rows = torch.arange(len(values), device=values.device).view(-1, *[1] * (places.ndim - 1))
    return values[rows, places.clamp(0, values.shape[1] - 1)]


class Past:
    """All that one stack has been given, in columns, of which some may be padding."""

    def __init__(self) -> None:
        self.columns: dict[Any, Tensor] = {}

    def add(self, name: Any, new: Tensor) -> Tensor:
        """Appends [B, new columns, ...], and returns all the columns."""
        self.columns[name] = torch.cat([self.columns[name], new], 1) if name in self.columns else new
        return self.columns[name]

    def advance(self, real: Tensor) -> None:
        """Takes new columns. Padding has no position of its own, and so shifts no chunk."""
        self.real = self.add("real", real)
        self.all_positions = self.real.cumsum(1) - 1
        self.positions = self.all_positions[:, -real.shape[1] :]

    def lengths(self) -> Tensor:
        return self.columns["real"].sum(1)

    def read(self, name: str, positions: Tensor) -> Tensor:
        by_position = (~self.columns["real"]).argsort(dim=1, stable=True)
        return at(self.columns[name], at(by_position, positions))

    def visible(self, window: int | None) -> Tensor:
        """[B, 1, new columns, all columns]. Padding sees only what is before it, or itself."""
        columns = torch.arange(self.real.shape[1], device=self.real.device)
        own = columns[-self.positions.shape[1] :, None]
        distance = self.positions[:, :, None] - self.all_positions[:, None]
        seen = self.real[:, None] & (columns <= own) & (distance <= (len(columns) if window is None else window))
        return (seen | (columns == own))[:, None]


class NCPCache:
    """The past of the three stacks, with the methods that `generate` calls."""

    is_compileable, is_croppable, layers = False, True, ()

    def __init__(self, chunk: int) -> None:
        self.chunk, self.encoder, self.concepts, self.decoder = chunk, Past(), Past(), Past()

    def get_seq_length(self, *_: Any) -> int:
        return self.decoder.columns["real"].shape[1] if self.decoder.columns else 0

    def reorder_cache(self, rows: Tensor) -> None:
        for past in self.encoder, self.concepts, self.decoder:
            past.columns = {name: values[rows] for name, values in past.columns.items()}

    def crop(self, length: int) -> None:
        """A negative length counts from the end, and 0 removes nothing."""
        for past in self.encoder, self.decoder:
            past.columns = {name: values[:, : int(length) or None] for name, values in past.columns.items()}
        if (real := self.concepts.columns.get("real")) is not None:
            self.concepts.columns["real"] = real & (real.cumsum(1) <= self.decoder.lengths()[:, None] // self.chunk)

    def activate_past_recording(self, **_: Any) -> None:
        """It always keeps the whole past."""


def rotate(x: Tensor, positions: Tensor, config: Settings, is_full: bool) -> Tensor:
    """Rotary positions, for [B, T, heads, head size]."""
    half = x.shape[-1] // 2
    pairs = torch.arange(half, device=x.device, dtype=torch.promote_types(x.dtype, torch.float32))
    frequencies, gain = 1 / config.rope_base ** (pairs / half), 1.0
    if scaling := config.llama3_rope:
        turns = frequencies * scaling["original_length"] / (2 * math.pi)
        kept = ((turns - scaling["slow_turns"]) / (scaling["fast_turns"] - scaling["slow_turns"])).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling["factor"])
    if is_full and (yarn := config.yarn):
        fast, slow = (
            half * math.log(yarn["original_length"] / (2 * math.pi * yarn[turns]), config.rope_base)
            for turns in ("beta_fast", "beta_slow")
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), 2 * half - 1)
        slowed = ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
        frequencies = frequencies * (1 - slowed + slowed / yarn["factor"])
        gain = yarn["attention_factor"] or 0.1 * math.log(yarn["factor"]) + 1
    angles = positions[..., None, None] * frequencies
    cos, sin, (first, second) = angles.cos() * gain, angles.sin() * gain, x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: Settings, window: int | None) -> None:
        super().__init__()
        self.config, self.window, self.size = config, window, config.head_dim or config.width // config.heads
        queries, keys = config.heads * self.size, (config.kv_heads or config.heads) * self.size
        self.query = nn.Linear(config.width, queries, config.qkv_bias)
        self.key = nn.Linear(config.width, keys, config.qkv_bias)
        self.value = nn.Linear(config.width, keys, config.qkv_bias)
        self.output = nn.Linear(queries, config.width, bias=False)
        if config.qk_norm != "none":
            self.query_norm = nn.RMSNorm(queries if config.qk_norm == "full" else self.size, config.norm_eps)
            self.key_norm = nn.RMSNorm(keys if config.qk_norm == "full" else self.size, config.norm_eps)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        query, key, value = self.query(x), self.key(x), self.value(x)
        if self.config.qk_norm == "full":
            query, key = self.query_norm(query), self.key_norm(key)
        query, key, value = (each.unflatten(-1, (-1, self.size)) for each in (query, key, value))
        if self.config.qk_norm == "per_head":
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = (rotate(each, past.positions, self.config, self.window is None) for each in (query, key))
        key, value = past.add((id(self), "key"), key), past.add((id(self), "value"), value)
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        mask, is_grouped = past.visible(self.window), key.shape[1] < query.shape[1]
        attended = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=is_grouped)
        return self.output(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.ffn_width, bias=False)
        self.up = nn.Linear(config.width, config.ffn_width, bias=False)
        self.down = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, config: Settings, window: int | None) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.attention, self.attention_norm = Attention(config, window), nn.RMSNorm(config.width, config.norm_eps)
        self.feed_forward, self.feed_forward_norm = FeedForward(config), nn.RMSNorm(config.width, config.norm_eps)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        if self.pre_norm:  # Llama and Qwen
            x = x + self.attention(self.attention_norm(x), past)
            return x + self.feed_forward(self.feed_forward_norm(x))
        x = x + self.attention_norm(self.attention(x, past))  # OLMo
        return x + self.feed_forward_norm(self.feed_forward(x))


def weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class Router(nn.Module):
    """Gives each position one weight for each of some states, and mixes them."""

    def __init__(self, width: int, sources: int, softmax: bool, biased: bool) -> None:
        super().__init__()
        self.first, self.second, self.softmax = weights(sources, width), weights(sources, sources), softmax
        self.static = weights(sources) if biased else None

    def forward(self, x: Tensor, sources: Tensor) -> Tensor:
        """[B, T, D] and [B, T, sources, D] -> [B, T, D]"""
        logits = F.linear(F.gelu(F.linear(x, self.first)), self.second, self.static)
        return torch.einsum("btn,btnd->btd", logits.softmax(-1) if self.softmax else logits, sources)


class Reads(nn.Module):
    """What each layer of a stack takes from the layers of another (the paper's CRC)."""

    def __init__(self, config: Settings, readers: int, sources: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width, config.norm_eps)
        self.routers = nn.ModuleList(Router(config.width, sources, True, False) for _ in range(readers))
        self.diags = nn.ParameterList(weights(config.width) for _ in range(readers))

    def forward(self, layer: int, x: Tensor, sources: Tensor) -> Tensor:
        return self.diags[layer] * self.routers[layer](x, self.norm(sources))


def size_of(x: Tensor, config: Settings) -> Tensor:
    """A grafted model routes each state at an RMS of 1, and scales the change back to the state's own size."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide.square().mean(-1, keepdim=True) + config.norm_eps).sqrt().to(x.dtype)


class Stack(nn.Module):
    """Blocks, after each of which a route mixes the input and all the outputs so far (the paper's IRC)."""

    def __init__(self, config: Settings, depth: int, softmax: bool = False, below: int = 0, above: int = 0) -> None:
        """`below` and `above` count the layers with which these formed one stack, before a graft."""
        super().__init__()
        self.config = config
        last_is_full = not config.concept_layers if config.last_layer_full is None else config.last_layer_full

        def window(layer: int) -> int | None:
            is_full = layer % config.full_attention_every == 0 or (last_is_full and layer == below + depth + above)
            return None if is_full else config.window

        self.blocks = nn.ModuleList(Block(config, window(below + layer + 1)) for layer in range(depth))
        routed = range(0 if config.routes == "none" else depth)
        self.routers = nn.ModuleList(Router(config.width, layer + 2, softmax, True) for layer in routed)

    def forward(
        self, x: Tensor, past: Past, read: Callable[[int, Tensor], Tensor] = lambda _, x: x
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's result, and each block's output as the routes see it."""
        is_rescaled = self.config.grafted and len(self.routers) > 0
        results, history = [], [x / size_of(x, self.config) if is_rescaled else x]
        for layer, block in enumerate(self.blocks):
            x = output = block(x, past)
            history.append(output / size_of(output, self.config) if is_rescaled else output)
            if self.routers:
                x = read(layer, self.routers[layer](history[-1], torch.stack(history, 2)))
            if is_rescaled:
                x = output + size_of(output, self.config) * (x - history[-1])
            results.append(x)
        return results, history[1:]


class ConceptModel(nn.Module):
    """Pools chunks into concepts, and forecasts each next one as a mix of the codebooks' entries."""

    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.config = config
        self.input_norm = nn.LayerNorm(config.width, config.norm_eps)
        own = Settings(**vars(config))
        if yarn := config.yarn:  # it was first trained on fewer positions than the token stacks
            length = yarn.get("concept_length", yarn["original_length"]) or yarn["original_length"] / config.chunk
            own.yarn = yarn | {"original_length": length}
        self.stack = Stack(own, config.concept_layers)
        reads_encoder = config.routes == "all" and config.encoder_layers > 1
        self.encoder_reads = Reads(config, config.concept_layers, config.encoder_layers - 1) if reads_encoder else None
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.heads = nn.Linear(config.width, config.segments * config.codes)
        self.codebooks = weights(config.segments, config.codes, config.width // config.segments)

    def forward(self, chunks: Tensor, past: Past) -> tuple[Tensor, list[Tensor]]:
        """Takes [B, M, chunk, states, D]: the encoder's result, and the outputs of its blocks but the last.

        Returns the concepts, and what the decoder reads: the forecasts, and the outputs of this stack's blocks.
        """
        pooled = chunks.mean(2)
        concepts = self.input_norm(pooled[:, :, 0])

        def read(layer: int, x: Tensor) -> Tensor:
            return x if self.encoder_reads is None else x + self.encoder_reads(layer, x, pooled[:, :, 1:])

        results, outputs = self.stack(concepts, past, read)
        scores = self.heads(self.norm(results[-1])).unflatten(-1, self.codebooks.shape[:2])
        shares = scores.softmax(-1) if self.config.merge == "softmax" else scores
        return concepts, [torch.einsum("bmsn,snd->bmsd", shares, self.codebooks).flatten(2), *outputs]

    def losses(self, concepts: Tensor, forecasts: Tensor, real: Tensor) -> dict[str, Tensor]:
        """Mean squared errors: of each forecast against the next concept, and of each concept's nearest codes."""
        targets, codebooks = concepts.detach().float(), self.codebooks.float()
        segments = targets[real].unflatten(-1, (len(codebooks), -1)).transpose(0, 1)
        nearest = at(codebooks, torch.cdist(segments, codebooks).argmin(-1))
        errors = {"ncp_loss": (forecasts[:, :-1].float() - targets[:, 1:])[real[:, 1:]], "vq_loss": nearest - segments}
        return {name: each.square().sum() / max(each.numel(), 1) for name, each in errors.items()}


class Decoder(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.config, width, depth, eps = config, config.width, config.decoder_layers, config.norm_eps
        self.stack = Stack(config, depth, not config.grafted, below=config.encoder_layers * config.grafted)
        self.norm = nn.RMSNorm(width, eps)
        if config.concept_layers:
            self.token_norm = None if config.grafted else nn.LayerNorm(width, eps)
            self.fusion_norm, self.fusion_scale = nn.LayerNorm(width, eps), weights(1)
        if config.concept_layers and config.routes == "all":
            self.gates = weights(depth, 2)
            self.forecast_norms = nn.ModuleList(nn.LayerNorm(width, eps) for _ in range(depth))
            self.forecast_diags = nn.ParameterList(weights(width) for _ in range(depth))
            self.encoder_reads = Reads(config, depth, config.encoder_layers)
            self.concept_reads = Reads(config, depth, config.concept_layers)

    def forward(self, x: Tensor, past: Past, encoded: list[Tensor], signals: Tensor | None) -> list[Tensor]:
        """`signals` [B, T, states, D] has each position's forecast, and then the concept stack's states."""
        if signals is None:
            return self.stack(x, past)[0]
        forecast, of_encoder = signals[:, :, 0], torch.stack(encoded, 2)
        fused = self.fusion_scale * self.fusion_norm(forecast)
        x = x + size_of(x, self.config) * fused if self.token_norm is None else self.token_norm(x) + fused

        def read(layer: int, x: Tensor) -> Tensor:
            if self.config.routes != "all":
                return x
            forecast_gate, concept_gate = self.gates[layer].softmax(0)
            x = x + forecast_gate * self.forecast_diags[layer] * self.forecast_norms[layer](forecast)
            x = x + self.encoder_reads(layer, x, of_encoder)
            return x + concept_gate * self.concept_reads(layer, x, signals[:, :, 1:])

        return self.stack(x, past, read)[0]


@dataclass
class NCPOutput(CausalLMOutputWithPast):
    """`loss` is the next-token loss alone. Pretraining adds these two, which come with labels and no earlier cache."""

    ncp_loss: Tensor | None = None
    vq_loss: Tensor | None = None


class NCPForCausalLM(PreTrainedModel, GenerationMixin):
    config_class: Any = NCPConfig
    _supports_sdpa = True
    _no_split_modules: Any = ("NCPForCausalLM",)  # routes join all the layers, so it lies on one device

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__(config)
        self.settings = settings = Settings(**config.model)
        config.vocab_size, config.hidden_size = settings.vocab_size, settings.width
        config.num_hidden_layers = settings.encoder_layers + settings.decoder_layers
        config.tie_word_embeddings = False  # transformers 4 would tie them by default; a tied model has no head
        self.embed = nn.Embedding(settings.vocab_size, settings.width)
        self.encoder = Stack(settings, settings.encoder_layers, above=settings.decoder_layers * settings.grafted)
        self.concepts = ConceptModel(settings) if settings.concept_layers else None
        self.decoder = Decoder(settings)
        self.head = None if settings.tie_embeddings else nn.Linear(settings.width, settings.vocab_size, bias=False)
        self.loss_type = "ForCausalLM"
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = False,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> NCPOutput:
        """Padding may lie anywhere, and positions follow from it. Hidden states are those of the token layers."""
        if options.get("output_attentions") or options.get("position_ids") is not None:
            raise NotImplementedError("NCP models take no position_ids, and do not return attentions")
        if attention_mask is not None and attention_mask.ndim != 2:
            raise NotImplementedError("the attention_mask of an NCP model is [batch, length]")
        x = self.embed(input_ids) if inputs_embeds is None else inputs_embeds
        real = (x.new_ones(x.shape[:2]) if attention_mask is None else attention_mask[:, -x.shape[1] :]).bool()
        cache = options.get("cache") or options.get("past_key_values") or NCPCache(self.settings.chunk)
        cache.decoder.advance(real)

        hidden, signals = [x], None
        encoded: list[Tensor] = []
        losses: dict[str, Any] = {}
        if self.concepts is not None:
            cache.encoder.advance(real)
            results, encoded = self.encoder(x, cache.encoder)
            hidden += results
            signals, losses = self._signals(self.concepts, [results[-1], *encoded[:-1]], cache, labels is not None)
        hidden += self.decoder(hidden[-1], cache.decoder, encoded, signals)
        hidden[-1] = self.decoder.norm(hidden[-1])
        kept = hidden[-1][:, -logits_to_keep:]
        logits = F.linear(kept, self.embed.weight) if self.head is None else self.head(kept)

        if labels is not None:
            losses["loss"] = self.loss_function(logits, labels, logits.shape[-1], options.get("num_items_in_batch"))
        wants_hidden = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        asked: dict[str, Any] = {"hidden_states": tuple(hidden) if wants_hidden else None}
        asked[CACHE] = cache if use_cache else None
        return NCPOutput(logits=logits, **asked, **losses)

    def _signals(
        self, model: ConceptModel, states: list[Tensor], cache: NCPCache, with_losses: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Runs the concept stack on the chunks that have just become whole, and gives each position its signals."""
        chunk, tokens, losses, is_first = self.settings.chunk, cache.encoder, {}, not cache.concepts.columns
        tokens.add("states", torch.stack(states if self.settings.routes == "all" else states[:1], 2))
        whole = tokens.lengths() // chunk
        done = torch.zeros_like(whole) if is_first else cache.concepts.lengths()
        if count := max(int((whole - done).max()), is_first):
            places = done[:, None] + torch.arange(count, device=whole.device)
            cache.concepts.advance(real := places < whole[:, None])
            chunks = tokens.read("states", places[..., None] * chunk + torch.arange(chunk, device=whole.device))
            concepts, signals = model(chunks, cache.concepts)
            cache.concepts.add("signals", torch.stack(signals, 2))
            losses = model.losses(concepts, signals[0], real) if with_losses and is_first else {}
        # A chunk's last token is the first to read what was made of that chunk. Earlier ones read zeros.
        newest = (tokens.positions + 1) // chunk - 1
        return cache.concepts.read("signals", newest) * (newest >= 0)[..., None, None], losses

    def get_input_embeddings(self) -> nn.Module:
        return self.embed

    def set_input_embeddings(self, value: Any) -> None:
        self.embed, self.config.model["vocab_size"] = value, value.num_embeddings

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self.head = new_embeddings

    def get_output_embeddings(self) -> nn.Module | None:
        return self.head

    def _prepare_cache_for_generation(self, generation_config: Any, model_kwargs: Any, *_: Any, **__: Any) -> Any:
        if generation_config.use_cache is not False and model_kwargs.get(CACHE) is None:
            model_kwargs[CACHE] = NCPCache(self.settings.chunk)


# The rest reads exports in the format of the released NCP-ArchPreview models, whose tensors have other names.


class NCPOlmo3Config(PretrainedConfig):
    """The authors' vLLM plugin registers no config class, so it too takes this one."""

    model_type = "ncp_olmo3"
    attribute_map: ClassVar[dict[str, str]] = {
        "num_hidden_layers": "num_layers",
        "num_key_value_heads": "num_query_groups",
        "intermediate_size": "ffn_hidden_size",
        "rms_norm_eps": "layernorm_epsilon",
    }


class NCPOlmo3ForCausalLM(NCPForCausalLM):
    config_class = NCPOlmo3Config

    @classmethod
    def from_pretrained(cls, name: str | Path, config: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """Gives an `NCPForCausalLM`. `RENAMING` has its config, and where each of its tensors is stored."""
        where = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
        hub = {key: options.pop(key) for key in where if key in options}

        def file(file_name: str) -> Path:
            return Path(str(cached_file(name, file_name, **hub)))

        ours, index = (json.loads(file(each).read_bytes()) for each in (RENAMING, "model.safetensors.index.json"))
        stored: dict[str, Tensor] = {}
        for each in set(index["weight_map"].values()):
            stored |= load_file(file(each))
        state = {
            key: torch.stack([stored.pop(part) for part in parts]).view(shape)
            for key, (shape, parts) in ours["tensors"].items()
        }
        for each, auto_class in (NCPConfig, "AutoConfig"), (NCPForCausalLM, "AutoModelForCausalLM"):
            each.register_for_auto_class(auto_class)  # so that what it saves stands alone too
        config = NCPConfig(**ours["config"], output_hidden_states=getattr(config, "output_hidden_states", False))
        with suppress(OSError):  # an export without a tokenizer has none
            options.setdefault("generation_config", GenerationConfig.from_pretrained(name, **hub))
        return NCPForCausalLM.from_pretrained(None, config=config, state_dict=state, **options)
