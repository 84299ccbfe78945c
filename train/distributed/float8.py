"""Float8 matmuls in the blocks, through torchao, with one scale for each tensor."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...extras import needed
from ...model.block import Block
from ...model.parameters import declarations
from ...settings import require

#: Float8 tensor cores came with Ada and Hopper, and take sizes that are multiples of this.
CAPABILITY, MULTIPLE = (8, 9), 16


def takes_float8(layer: nn.Module) -> bool:
    """The blocks' own matrices, which are those that Muon can train, unless they are frozen."""
    return (
        type(layer) is nn.Linear
        and layer.weight.requires_grad
        and declarations(layer)["weight"].muon
        and not any(size % MULTIPLE for size in layer.weight.shape)
    )


def float8_layers(model: nn.Module) -> list[str]:
    blocks = ((path, each) for path, each in model.named_modules() if isinstance(each, Block))
    return [name for path, block in blocks for name, layer in block.named_modules(prefix=path) if takes_float8(layer)]


def use_float8(model: nn.Module, device: torch.device) -> None:
    """Weights, gradients and their names stay as they are. A CPU emulates the arithmetic."""
    if device.type == "cuda":
        require(
            torch.cuda.get_device_capability(device) >= CAPABILITY,
            f"train.float8 needs an Ada or Hopper GPU or a later one, not {torch.cuda.get_device_name(device)}",
        )
    chosen = {name: model.get_submodule(name) for name in float8_layers(model)}
    require(
        chosen,
        f"train.float8 needs matrices in the blocks whose sizes are multiples of {MULTIPLE}, and which are trained: "
        "adapt.method=vq and lora freeze them",
    )
    logging.disable(logging.WARNING)  # it warns of each of its compiled extensions, which float8 does not use
    try:
        float8 = needed("torchao.float8")
    finally:
        logging.disable(logging.NOTSET)

    class Linear(float8.float8_linear.Float8Linear):  # type: ignore[name-defined]
        def forward(self, x: Tensor) -> Tensor:
            """Validation measures the weights as `ncp eval` will."""
            return super().forward(x) if self.training else F.linear(x, self.weight, self.bias)

    # The weights' gradients sum over the tokens, whose number is free.
    config = float8.Float8LinearConfig(emulate=device.type == "cpu", pad_inner_dim=True)
    float8.convert_to_float8_training(model, module_filter_fn=lambda _, name: name in chosen, config=config)
    for name, before in chosen.items():
        layer = model.get_submodule(name)
        layer.__class__, vars(layer)["_declarations"] = Linear, vars(before)["_declarations"]
