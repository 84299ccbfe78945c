import builtins
import importlib
import inspect
import random
import sys
from itertools import pairwise

import pytest
import torch
from models import PLAIN, lively_model, random_tokens
from torch.nn.attention import varlen

from ncp.kernels import attention as module
from ncp.kernels import flash
from ncp.kernels import varlen as by_document
from ncp.kernels.attention import attention, attention_backend, attention_definition
from ncp.kernels.backend import using_kernels
from ncp.kernels.varlen import Documents
from ncp.train.distributed.sharding import compile_and_recompute

CPU = torch.device("cpu")
FLASH_3 = """
def flash_attn_func(*a, **k): return defined_flash_attn(*a, **k), None
def flash_attn_varlen_func(*a, **k): return defined_varlen(*a, **k), None
"""
FLASH_4 = """
import torch

def _flash_attn_fwd(
    q, k, v, causal, window_size_left, window_size_right, return_lse, out, lse,
    cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
):
    window = (-1, -1) if window_size_left is None else (window_size_left, window_size_right)
    if cu_seqlens_q is None:
        return out.copy_(defined_flash_attn(q, k, v, causal, window))
    assert lse.shape == (q.shape[1], len(q))
    out.copy_(defined_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window))

def _flash_attn_bwd(
    q, k, v, out, dout, lse, causal, window_size_left, window_size_right, dq, dk, dv,
    cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
):
    if cu_seqlens_q is not None:
        for each in zip(*(x[None].split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v, out, dout, dq, dk, dv))):
            _flash_attn_bwd(*each[:5], None, causal, window_size_left, window_size_right, *each[5:])
        return
    k, v = k.expand_as(q), v.expand_as(q)
    distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    unseen = (distance < 0) | (distance > (q.shape[1] if window_size_left is None else window_size_left))
    scale = q.shape[-1] ** -0.5
    shares = (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale).masked_fill(unseen, -torch.inf).softmax(-1)
    by_score = scale * shares * (torch.einsum("bqhd,bkhd->bhqk", dout, v) - (dout * out).sum(-1).mT[..., None])
    dq.copy_(torch.einsum("bhqk,bkhd->bqhd", by_score, k))
    dk.copy_(torch.einsum("bhqk,bqhd->bkhd", by_score, q).sum_to_size(dk.shape))
    dv.copy_(torch.einsum("bhqk,bqhd->bkhd", shares, dout).sum_to_size(dv.shape))
"""
#: The files of each, by path. flash-attn 2.8.3 has a `cute` of its own, which overwrites that of version 4.
PACKAGES = {
    "2": {"flash_attn/__init__.py": "flash_attn_func, flash_attn_varlen_func = defined_flash_attn, defined_varlen"},
    "3": {"flash_attn_interface.py": FLASH_3},
    "4": {"flash_attn/cute/interface.py": FLASH_4, "flash_attn_4-4.0.0.dist-info/METADATA": "Name: flash-attn-4"},
    "2's early cute": {"flash_attn/cute/interface.py": "def _flash_attn_bwd(q, k, v, out, dout, lse, causal): ..."},
    "2's broken cute": {"flash_attn/cute/interface.py": "raise AttributeError('cutlass has no such thing')"},
}


def inputs(length):
    return torch.randn(3, 2, length, 2, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(length))


def test_a_window_counts_earlier_positions():
    query, key, value = inputs(9)
    seen = torch.autograd.functional.jacobian(lambda value: attention(query, key, value, 3)[0, 7].sum(), value)
    assert seen[0].abs().sum((1, 2)).nonzero().flatten().tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("window", [None, 1, 4, 11, 12, 40])
@pytest.mark.parametrize("length", [1, 5, 13, 23])
def test_bands_are_the_definition(length, window, monkeypatch):
    monkeypatch.setattr(module, "BAND_QUERIES", 5)
    torch.testing.assert_close(attention(*inputs(length), window), attention_definition(*inputs(length), window))


def flash_attn_func(query, key, value, causal=False, window_size=(-1, -1)):
    """As flash-attn documents it: query i sees keys i - left to i + right."""
    assert causal and window_size[1] in (-1, 0)
    return attention_definition(query, key, value, None if window_size[0] < 0 else window_size[0])


def flash_attn_varlen_func(query, key, value, cu_q, cu_k, max_q, max_k, causal=False, window_size=(-1, -1)):
    assert cu_q.dtype == torch.int32 and torch.equal(cu_q, cu_k) and cu_q.diff().max() <= min(max_q, max_k)
    documents = zip(*(each[None].split(cu_q.diff().tolist(), 1) for each in (query, key, value)), strict=True)
    return torch.cat([flash_attn_func(*each, causal, window_size)[0] for each in documents])


def assert_documents_stand_alone(length, starts, window, key_heads=None):
    def alone(*tensors):
        documents = ([each.flatten(0, 1)[None, start:end] for each in tensors] for start, end in pairwise(starts))
        return torch.cat([attention_definition(*each, window) for each in documents], 1).view(tensors[0].shape)

    documents, results = Documents.at(torch.tensor(starts, dtype=torch.int32), length), []
    for function in attention, attention_definition, lambda *arguments: alone(*arguments[:3]):
        tensors = inputs(length).requires_grad_()
        out = function(tensors[0], *tensors[1:, :, :, :key_heads], window, documents)
        results.append([out, torch.autograd.grad(out.sin().sum(), tensors)])
    torch.testing.assert_close(results[:2], [results[2]] * 2)


@pytest.mark.parametrize("seed", range(24))
def test_a_cpu_attends_within_documents(seed, monkeypatch):
    monkeypatch.setattr(by_document, "BAND_QUERIES", 5)
    monkeypatch.setattr(by_document, "SHARED_TOKENS", 9)
    by_document._tiles.cache_clear()
    chance = random.Random(seed)
    starts = sorted({0, 31, 62, *chance.sample(range(62), chance.choice([0, 3, 20]))})
    starts = [0, 10, 20, 31, 41, 51, 62] if seed % 4 == 0 else starts
    assert_documents_stand_alone(31, starts, chance.choice([None, 1, 4, 9, 12]), chance.choice([None, 1]))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes packages that stand in for flash-attn's, and pretends that tensors are on a GPU of some generation."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(flash, "_modules", {})
    monkeypatch.setattr(flash, "_failures", {})
    monkeypatch.setattr(builtins, "defined_flash_attn", flash_attn_func, raising=False)
    monkeypatch.setattr(builtins, "defined_varlen", flash_attn_varlen_func, raising=False)

    def write(generation, *versions):
        monkeypatch.setattr(module, "flash_generation", lambda *_: generation)
        for name, text in {name: text for version in versions for name, text in PACKAGES[version].items()}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("generation", "versions", "expected"),
    [
        (9, [], "SDPA, and varlen_attn for windows"),
        (9, ["2"], "SDPA, and flash-attn 2 for windows"),
        (8, ["2", "3", "4"], "SDPA, and flash-attn 2 for windows"),
        (9, ["2", "3", "4"], "flash-attn 3"),
        (10, ["2", "3", "4"], "flash-attn 4"),
        (9, ["2", "2's early cute"], "SDPA, and flash-attn 2 for windows"),
        (9, ["2", "2's broken cute"], "SDPA, and flash-attn 2 for windows"),
        (9, ["4", "2", "2's early cute"], "SDPA, and flash-attn 2 for windows"),
        (9, ["4", "2's broken cute"], "SDPA, and varlen_attn for windows"),
    ],
)
def test_each_kind_of_layer_gets_the_best_sound_kernel_for_the_gpu(generation, versions, expected, install):
    install(generation, *versions)
    assert attention_backend(CPU, torch.bfloat16, 8) == expected
    with using_kernels("torch"):
        assert "flash" not in attention_backend(CPU, torch.bfloat16, 8)


@pytest.mark.parametrize("version", ["2", "3", "4"])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("key_heads", [None, 1])
def test_flash_attn_is_called_as_it_documents(version, window, key_heads, install):
    install(9, version)
    results = []
    for function in attention, attention_definition:
        tensors = inputs(9).requires_grad_()
        out = function(tensors[0], *tensors[1:, :, :, :key_heads], window)
        results.append([out, torch.autograd.grad(out.sin().sum(), tensors)])
    torch.testing.assert_close(*results)
    assert attention_backend(CPU, torch.bfloat16, 8, packed=True) == f"flash-attn {version}"
    assert_documents_stand_alone(9, [0, 1, 7, 9, 18], window, key_heads)


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_blocks_with_flash_attn_4_compile_whole(recompute, install):
    install(9, "4")
    torch._dynamo.reset()
    model, tokens, graphs = lively_model(**PLAIN), random_tokens(1, 12), []
    compile_and_recompute(model, recompute, compiled=True, backend=lambda graph, _: graphs.append(graph) or graph)
    model(tokens)
    assert ["flash_attn_4" in graph.print_readable(print_output=False) for graph in graphs] == [True, True]


def test_without_flash_attn_a_gpu_gets_pytorchs_windowed_kernel(monkeypatch):
    signature = inspect.signature(varlen.varlen_attn)

    def varlen_attn(*args, **options):
        given = signature.bind(*args, **options).arguments
        starts = given["cu_seq_q"]
        assert starts.dtype == torch.int32 and given["max_q"] == given["max_k"] == 9
        rows = zip(*(given[name].split(starts.diff().tolist()) for name in ("query", "key", "value")), strict=True)
        return torch.cat(
            [flash_attn_func(q[None], k[None], v[None], True, given["window_size"])[0] for q, k, v in rows]
        )

    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(module, "flash_generation", lambda *_: 9)
    torch.testing.assert_close(attention(*inputs(9), 3), attention_definition(*inputs(9), 3))
    for window in None, 3:
        assert_documents_stand_alone(9, [0, 1, 7, 9, 18], window, 1)


@pytest.mark.parametrize(
    ("generation", "versions", "windowed", "expected"),
    [
        (9, [], True, ["ncp-pretrain[flash]"]),
        (10, ["2"], True, ["ncp-pretrain[flash]"]),
        (9, [], False, []),
        (8, [], True, []),
        (9, ["4"], True, []),
        (8, ["4"], True, ["flash-attn 4 is installed but not used: it has no kernels for compute capability 8"]),
        (9, ["4", "2's broken cute"], False, ["not used: AttributeError: cutlass has no such thing"]),
        (9, ["4", "2's early cute"], True, ["flash-attn 2 may have overwritten it", "ncp-pretrain[flash]"]),
    ],
)
def test_the_advice_says_what_to_install_and_why_a_version_is_not_used(
    generation, versions, windowed, expected, install
):
    install(generation, *versions)
    lines = flash.advice(generation, 8, windowed)
    assert len(lines) == len(expected) and all(part in line for part, line in zip(expected, lines, strict=True))
