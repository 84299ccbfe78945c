"""Float8 as a CPU emulates it."""

from dataclasses import replace

import pytest
import torch
from models import SMALL, random_tokens
from runs import rows, run, saved_state

from ncp.analysis.eval.evaluation import Request, evaluate
from ncp.errors import InputError
from ncp.model import Labels, new_model
from ncp.train.distributed.float8 import float8_layers, use_float8
from ncp.train.distributed.sharding import compile_and_recompute

CONFIG = replace(SMALL, width=32, ffn_width=48, segments=2, codes=8, vocab_size=64, mtp=True, pre_norm=True)
SIZES = {"model.width": 32, "model.ffn_width": 48}
RUN = {"train.precision": "bf16", "train.steps": 24, "log.validate_every": None, "log.every": 4}


def test_only_the_blocks_matrices_take_it():
    names = float8_layers(new_model(CONFIG))
    assert len(names) == 7 * (CONFIG.layers + 1) and all(".blocks." in name for name in names)


def test_a_matmul_is_that_of_its_inputs_scaled_and_rounded_to_float8():
    def rounded(tensor, dtype=torch.float8_e4m3fn):
        scale = torch.finfo(dtype).max / tensor.abs().max()
        return (tensor.detach() * scale).to(dtype).float() / scale

    model, generator = new_model(CONFIG), torch.Generator().manual_seed(0)
    use_float8(model, torch.device("cpu"))
    layer = model.decoder.stack.blocks[0].feed_forward.up
    x, grad = (torch.randn(21, width, generator=generator).requires_grad_() for width in (32, 48))
    found = layer(x), *torch.autograd.grad(layer(x), (x, layer.weight), grad)
    x, weight, grad = rounded(x), rounded(layer.weight), rounded(grad, torch.float8_e5m2)
    torch.testing.assert_close(found, (x @ weight.T, grad @ weight, grad.T @ x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_gradients_are_near_those_of_bf16_and_validation_is_exact(recompute):
    tokens, found = random_tokens(3, 21), []
    for float8 in False, True:
        model = new_model(CONFIG, dtype=torch.bfloat16)
        if float8:
            use_float8(model, tokens.device)
        compile_and_recompute(model, recompute)
        model(tokens, Labels.of(tokens)).head.backward()
        grads = torch.cat([each.grad.flatten().float() for each in model.parameters() if each.grad is not None])
        found.append((grads, model.eval()(tokens).logits, list(model.state_dict())))
    (wide, wide_logits, wide_names), (narrow, logits, names) = found
    assert 0.01 < (narrow - wide).norm() / wide.norm() < 0.15
    assert torch.equal(logits, wide_logits) and names == wide_names


@pytest.mark.slow
def test_it_learns_as_bf16_does_and_checkpoints_do_not_depend_on_it(shards, tmp_path):
    wide = rows(run(shards, tmp_path / "bf16", SIZES | RUN))
    run(shards, tmp_path / "float8", SIZES | RUN | {"train.float8": True, "train.stop_at": 4}, ranks=2)
    with pytest.raises(InputError, match=r"train\.float8 was true, is false"):
        run(shards, tmp_path / "float8", SIZES | RUN)
    run(shards, tmp_path / "float8", SIZES | RUN | {"train.float8": False, "train.stop_at": 8})
    narrow = rows(run(shards, tmp_path / "float8", SIZES | RUN | {"train.float8": True}))
    assert narrow[-1]["val/ntp"] != wide[-1]["val/ntp"]
    assert narrow[-1]["val/ntp"] == pytest.approx(wide[-1]["val/ntp"], rel=0.02)
    assert narrow[-1]["val/ntp"] < 0.85 * narrow[0]["loss/ntp"]
    states = [{k: (v.shape, v.dtype) for k, v in saved_state(tmp_path / each).items()} for each in ("bf16", "float8")]
    assert states[0] == states[1]
    measured = evaluate(Request(tmp_path / "float8", precision="bf16"))["losses"]["held out"]["loss"]
    assert measured == pytest.approx(narrow[-1]["val/ntp"], rel=1e-4)


def test_a_model_that_it_would_not_touch_is_refused(shards, tmp_path):
    with pytest.raises(InputError, match="multiples of 16"):
        run(shards, tmp_path, {"train.float8": True})
