import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from models import PLAIN, SMALL, VARIANTS, lively_model, random_tokens, stack_the_routes
from torch.utils.flop_counter import FlopCounterMode

from ncp.kernels.attention import visible
from ncp.model import Labels, ModelConfig, new_model
from ncp.model.config import YarnConfig
from ncp.model.cost import flops_per_token, parameter_count
from ncp.model.losses import concept_losses
from ncp.model.parameters import InitialWeights
from ncp.model.sequence import WholeRows
from ncp.model.storage.ncp_olmo3 import stored_tensors
from ncp.model.weights import build_empty, parameter_shapes

RELEASED = ModelConfig(vocab_size=100_278, qk_norm="full")


def test_parameter_counts_are_the_papers():
    assert parameter_count(RELEASED) == 8_938_363_793
    shapes = parameter_shapes(RELEASED)
    quantiser = [s for name, s in shapes.items() if name.startswith(("concepts.heads", "concepts.codebooks"))]
    assert sum(map(math.prod, quantiser)) == 17_305_600
    plain = [parameter_count(replace(RELEASED, **PLAIN | {"decoder_layers": n})) for n in (32, 34, 40)]
    assert plain == [7_298_011_136, 7_702_794_240, 8_917_143_552]


def test_the_concept_stack_is_stretched_from_its_own_length():
    """Against a token stack, which the next test compares with transformers."""
    ropes, tokens = {}, random_tokens(1, 48)
    for name, changes in {"concepts": {"yarn": YarnConfig(8, 1024)}, "tokens": {"yarn": YarnConfig(8, 256)}}.items():
        model = lively_model(rope_base=100.0, **changes)
        for stack in model.encoder, model.concepts.stack:
            hook = lambda _, args, key=(name, stack.of_concepts): ropes.update({key: args[1][0][:, :12]})  # noqa: E731
            stack.blocks[1].register_forward_pre_hook(hook)
        model(tokens)
    torch.testing.assert_close(ropes["concepts", True], ropes["tokens", False])
    assert not torch.allclose(ropes["concepts", True], ropes["concepts", False])


@pytest.mark.parametrize("yarn", [None, YarnConfig(factor=4.0, original_length=16)])
def test_plain_model_is_transformers_olmo3(yarn):
    from transformers import Olmo3Config, Olmo3ForCausalLM

    ours = lively_model(**PLAIN | {"decoder_layers": 6}, qk_norm="full", full_attention_every=4, yarn=yarn)
    default = {"rope_type": "default", "rope_theta": 500_000.0}
    stretched = {**default, "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    theirs = Olmo3ForCausalLM(
        Olmo3Config(
            vocab_size=53,
            hidden_size=24,
            intermediate_size=40,
            num_hidden_layers=6,
            num_attention_heads=2,
            max_position_embeddings=64,
            rms_norm_eps=1e-6,
            sliding_window=5,
            layer_types=[f"{kind}_attention" for kind in ["sliding"] * 3 + ["full", "sliding", "full"]],
            rope_parameters={"sliding_attention": default, "full_attention": stretched if yarn else default},
            pad_token_id=None,
            eos_token_id=None,
        )
    )
    state = {}
    for name, value in ours.state_dict().items():
        (stored,) = stored_tensors(name, value.shape, ours.config)
        state[stored if stored.startswith("lm_head") else "model." + stored.removeprefix("decoder.")] = value
    theirs.load_state_dict(state)
    tokens = random_tokens(2, 40)
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_a_token_never_changes_an_earlier_logit(variant):
    model = lively_model(torch.float64, **VARIANTS[variant])
    longest = model(random_tokens(1, 15)).logits
    for length in [1, 2, 3, 12, 13, 14, 15]:
        tokens = random_tokens(1, 15)[:, :length].repeat(length + 1, 1)
        tokens[1:] = (tokens[1:] + torch.eye(length, dtype=torch.int64)) % SMALL.vocab_size
        logits = model(tokens).logits
        torch.testing.assert_close(logits[0], longest[0, :length])
        moved = (logits[1:] - logits[0]).abs().amax(-1) > 1e-11  # [changed token, position]
        assert not moved.tril(-1).any()
        assert moved.diagonal().all()


def reached(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    grads = torch.autograd.grad(loss, parameters, allow_unused=True, retain_graph=True)
    return {name for name, grad in zip(names, grads, strict=True) if grad is not None and grad.any()}


@pytest.mark.parametrize("variant", ["default", "released", "within", "no_routes"])
def test_each_loss_reaches_only_its_parameters(variant):
    model, tokens = lively_model(**VARIANTS[variant]), random_tokens(2, 19)
    losses = model(tokens, Labels.of(tokens))
    names = {name for name, _ in model.named_parameters()}
    assert reached(model, losses.head) == names
    assert reached(model, losses.sums["ncp"]) == {n for n in names if n.startswith(("embed.", "encoder.", "concepts."))}
    assert reached(model, losses.sums["vq"]) == {"concepts.codebooks"}


def test_the_ncp_target_gets_no_gradient():
    model, tokens = lively_model(), random_tokens(1, 12)
    concepts = model(tokens).concepts
    (grad,) = torch.autograd.grad(
        concept_losses(concepts, Labels.of(tokens), 4, WholeRows(tokens.shape[1], tokens.device))["ncp"],
        concepts.pooled,
    )
    assert grad[:, :-1].any()
    assert not grad[:, -1].any()


def test_padding_counts_in_no_loss():
    model, tokens = lively_model(torch.float64), random_tokens(3, 20)
    lengths = [20, 11, 3]
    real = torch.arange(20) < torch.tensor(lengths)[:, None]
    padded = model(tokens, Labels.of(tokens, real), z_weight=0.1)
    rows = [tokens[i : i + 1, :length] for i, length in enumerate(lengths)]
    alone = [model(row, Labels.of(row), z_weight=0.1) for row in rows]
    torch.testing.assert_close(padded.head, sum(each.head for each in alone))
    for term in "ncp", "vq":
        torch.testing.assert_close(padded.sums[term], sum(each.sums[term] for each in alone))


def test_head_loss_is_cross_entropy_plus_z_loss():
    model, tokens = lively_model(), random_tokens(2, 13)
    logits = model(tokens).logits[:, :-1]
    expected = F.cross_entropy(logits.mT, tokens[:, 1:], reduction="sum") + 0.3 * (logits.logsumexp(-1) ** 2).sum()
    torch.testing.assert_close(model(tokens, Labels.of(tokens), z_weight=0.3).head, expected)


def test_multi_token_prediction_sees_the_next_token_and_predicts_the_one_after():
    model, tokens = lively_model(torch.float64, mtp=True), random_tokens(1, 12)

    def logits(tokens):
        embedded = model.embed(tokens)
        return model.head(
            model.mtp(model.hidden(embedded)[0], embedded, WholeRows(embedded.shape[1], embedded.device))
        )[0]

    expected = F.cross_entropy(logits(tokens)[:-2], tokens[0, 2:], reduction="sum")
    torch.testing.assert_close(model(tokens, Labels.of(tokens)).sums["mtp"], expected)
    changed = tokens.index_fill(1, torch.tensor(7), (tokens[0, 7] + 1) % 53)
    assert ((logits(changed) - logits(tokens)).abs().amax(-1) > 1e-11).tolist() == [False] * 6 + [True] * 6


def test_initial_values():
    config = replace(SMALL, width=240, ffn_width=200, vocab_size=500, codes=64)
    weights = new_model(config, seed=3).state_dict()
    sigma, cut = math.sqrt(2 / (5 * 240)), 0.9866  # a cut at 3 sigma narrows a normal by this much
    deviations = {
        "embed.weight": sigma,
        "head.weight": sigma,
        "concepts.codebooks": sigma,
        "concepts.heads.weight": sigma,
        "encoder.blocks.0.attention.query.weight": sigma,
        "encoder.blocks.0.attention.output.weight": sigma / math.sqrt(14),
        "decoder.stack.blocks.1.feed_forward.down.weight": sigma / math.sqrt(14),
        "encoder.routers.2.first": 240**-0.5,
    }
    for name, deviation in deviations.items():
        assert weights[name].std() == pytest.approx(cut * deviation, rel=0.06), name
        assert weights[name].abs().max() <= 3.0001 * deviation
    constants = {
        "encoder.routers.1.second": 0,
        "decoder.gates": 0,
        "concepts.heads.bias": 0,
        "decoder.forecast_norms.1.weight": 1,
        "decoder.encoder_reads.norm.weight": 1,
        "decoder.concept_reads.diags.0": 0.02,
        "decoder.forecast_diags.1": 0.05,
        "decoder.fusion_scale": 0.1,
    }
    for name, value in constants.items():
        assert (weights[name] == value).all(), name
    assert weights["encoder.routers.1.static"].tolist() == [0, 0, 1]
    assert len(weights["embed.weight"].unique(dim=0)) == 500
    assert not torch.equal(weights["embed.weight"], weights["head.weight"])
    assert not torch.equal(weights["embed.weight"], new_model(config, seed=4).embed.weight)
    for start, stop in (0, 1), (60, 131), (448, 500), (500, 500):
        rows = InitialWeights(build_empty(config), 3).rows("embed.weight", (500, 240), start, stop)
        assert torch.equal(rows, weights["embed.weight"][start:stop])


@pytest.mark.parametrize("variant", VARIANTS)
def test_flops_agree_with_pytorchs_counter(variant, monkeypatch):
    stack_the_routes(monkeypatch)  # the counter cannot see into the fused ones
    model, tokens = lively_model(**VARIANTS[variant]), random_tokens(2, 24)
    config, aten = model.config, torch.ops.aten

    def in_place_product(_, left, right, **__):
        return 2 * math.prod(left) * right[1]

    with FlopCounterMode(display=False, custom_mapping={aten.addmm_: in_place_product}) as counter:
        losses = model(tokens, Labels.of(tokens))
        (losses.head + (losses.sums["mtp"] if config.mtp else 0)).backward()
    counts = counter.get_flop_counts()["Global"]
    flops = flops_per_token(config, 24)
    assert sum(counts.get(op, 0) for op in (aten.mm, aten.addmm, aten.addmm_, aten.bmm)) == pytest.approx(
        48 * flops.matrices
    )
    # The counter takes no account of masks, so attention is counted from the masks themselves.
    stacks = ("encoder", 24), ("concepts", 24 // config.chunk), ("decoder", 24)
    pairs = sum(visible(torch.arange(n), torch.arange(n), w).sum() for d, n in stacks for w in config.windows(d))
    pairs += config.mtp * 24 * 25 // 2
    assert 24 * flops.attention == pytest.approx(3 * 4 * config.query_width * int(pairs))
