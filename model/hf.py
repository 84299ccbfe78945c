"""Importing this lets transformers' `AutoModelForCausalLM` load any export. The network is our own, wrapped."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..data.tokenize.tokenizer import GENERATION_FILE
from ..settings import require
from .inference.cache import Cache, refuse_uncacheable
from .network import LanguageModel
from .storage import ncp_olmo3, ncp_pretrain
from .storage.export import write_folder
from .storage.folder import INDEX, SINGLE, ModelFolder, format_of
from .storage.hub import download_model
from .storage.loading import build_model
from .weights import new_model

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
#: Options of `from_pretrained` that would change the model.
REFUSED = ("quantization_config", "load_in_4bit", "load_in_8bit", "state_dict", "gguf_file", "variant", "tp_plan")


class NCPConfig(PreTrainedConfig):
    model_type = ncp_pretrain.MODEL_TYPE


class ReleasedConfig(PreTrainedConfig):
    model_type = ncp_olmo3.MODEL_TYPE


class PaddedCache:
    """Ours, as `generate` sees one: it counts columns of a padded batch, where ours counts each row's tokens."""

    is_compileable, is_croppable, layers = False, True, ()

    def __init__(self) -> None:
        self.rows, self.real = Cache(0), torch.empty(0, 0, dtype=torch.bool)

    def add(self, real: Tensor) -> Cache:
        if not len(self.real):
            self.rows, self.real = Cache(len(real)), real[:, :0]
        self.real = torch.cat([self.real, real], 1)
        return self.rows

    def get_seq_length(self) -> int:
        return self.real.shape[1]

    def reorder_cache(self, rows: Tensor) -> None:
        self.rows.select(rows.tolist())
        self.real = self.real[rows]

    def crop(self, length: int) -> None:
        """A negative length counts from the end, and 0 removes nothing."""
        self.real = self.real[:, : int(length) or None]
        self.rows.roll_back(self.real.sum(1).tolist())

    def activate_past_recording(self, **_: Any) -> None:
        """It can always roll back."""


class NCPForCausalLM(PreTrainedModel, GenerationMixin):
    config_class: Any = NCPConfig
    _supports_sdpa = True

    def __init__(self, config: PreTrainedConfig, network: LanguageModel | None = None) -> None:
        super().__init__(config)
        stored = config.to_dict()
        self.network = new_model(format_of(stored).read_config(stored)) if network is None else network
        config.vocab_size, config.hidden_size = self.network.config.vocab, self.network.config.width
        self.loss_type = "ForCausalLM"
        self.post_init()

    def init_weights(self) -> None:
        """The network comes with its own."""

    def _prepare_cache_for_generation(self, generation_config: Any, model_kwargs: Any, *_: Any, **__: Any) -> Any:
        if generation_config.use_cache is not False and model_kwargs.get("cache") is None:
            model_kwargs["cache"] = PaddedCache()

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embed

    def get_output_embeddings(self) -> nn.Module:
        return self.network.head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: PaddedCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = False,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """Padding may lie anywhere. The loss is the next-token loss alone, and a cached pass has no gradients."""
        for name in "inputs_embeds", "position_ids", "past_key_values":
            require(options.get(name) is None, f"{name} is not implemented for NCP models")
        for name in "output_attentions", "output_hidden_states":
            require(not options.get(name), f"{name} is not implemented for NCP models")
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        real = real[:, -input_ids.shape[1] :]
        # Padding moves to the right, where it shifts no chunk.
        order = (~real).argsort(dim=1, stable=True)
        tokens = input_ids.masked_fill(~real, 0).gather(1, order)
        if cache is None and not use_cache:
            hidden, _ = self.network.hidden(self.network.embed(tokens))
        else:
            cache = cache or PaddedCache()
            refuse_uncacheable(self.network)
            with torch.no_grad():
                hidden = self.network.extend(cache.add(real), tokens, real.sum(1).tolist())
        logits = self.network.head(hidden.take_along_dim(order.argsort(1)[:, -logits_to_keep:, None], 1))
        loss = None
        if labels is not None:
            require(cache is None or not torch.is_grad_enabled(), "a pass with a cache has no gradients to train with")
            loss = self.loss_function(logits, labels, logits.shape[-1], options.get("num_items_in_batch"))
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)  # type: ignore[arg-type]

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, name: str | Path, config: PreTrainedConfig | None = None, device_map: Any = None, **options: Any
    ) -> "NCPForCausalLM":
        """Reads the folder as `load_model` does, which checks every tensor. The model goes to one device."""
        for option in REFUSED:
            require(not options.get(option), f"{option} is not implemented for NCP models")
        trusted = bool(options.get("trust_code") or options.get("trust_remote_code"))
        if not (path := Path(name)).is_dir():
            revision = f"@{options['revision']}" if options.get("revision") else ""
            path = download_model(
                f"{name}{revision}", trusted, **{key: options[key] for key in HUB_OPTIONS if key in options}
            )
        stored = ModelFolder(path / (options.get("subfolder") or ""), trusted)
        config = config or AutoConfig.from_pretrained(stored.path, trust_remote_code=False)
        stored.config = format_of(config.to_dict()).read_config(config.to_dict())

        devices = set(device_map.values()) if isinstance(device_map, dict) else {device_map or "cpu"}
        require(len(devices) == 1, "an NCP model lies on one device, so device_map must name one")
        if (device := devices.pop()) == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = options.get("dtype") or options.get("torch_dtype") or "auto"
        if dtype == "auto":
            dtype = stored.widest_dtype
        config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        model = cls(config, build_model(stored, device, config.dtype)).eval()
        if options.get("generation_config") or (stored.path / GENERATION_FILE).exists():
            model.generation_config = options.get("generation_config") or GenerationConfig.from_pretrained(stored.path)
        return model

    def save_pretrained(self, folder: str | Path, **_: Any) -> None:  # type: ignore[override]
        """Writes an export, without the tokenizer."""
        folder, state = Path(folder), self.network.state_dict()
        require(not any((folder / name).exists() for name in (INDEX, SINGLE)), f"{folder} already holds a model")
        folder.mkdir(parents=True, exist_ok=True)
        weights: Any = SimpleNamespace(rows=lambda name, _, start, stop: state[name][start:stop])
        ids = self.generation_config.to_dict()
        write_folder(folder, self.network.config, weights, self.config.max_position_embeddings, ids)
        self.generation_config.to_json_file(folder / GENERATION_FILE)


class ReleasedForCausalLM(NCPForCausalLM):
    config_class = ReleasedConfig


for _model in NCPForCausalLM, ReleasedForCausalLM:
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModelForCausalLM.register(_model.config_class, _model, exist_ok=True)
