import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ncp.kernels.check
from ncp.errors import InputError
from ncp.kernels import cpp
from ncp.kernels.backend import using_kernels
from ncp.kernels.check import TOLERANCE, Sizes, _values_and_gradients, cases, check_kernels, largest_error
from ncp.kernels.cross_entropy import head_loss, head_loss_definition
from ncp.kernels.routes import Routing, Sources, StackedSources, by_cpp, by_torch, ops

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[2]
CASES = {case.name: case for case in cases(Sizes())}


def routes(sizes):
    return [case for case in cases(sizes) if case.name.startswith("route")]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(0, 9), st.integers(1, 4), st.integers(1, 3), st.integers(2, 9))
def test_the_cpu_path_is_the_definition(batch, chunk, extra, layers, segments, segment_width):
    sizes = Sizes(batch, chunk + extra, segments * segment_width, chunk, layers, segments)
    for case in cases(sizes):
        assert largest_error(case, CPU, torch.float64) < 1e-8, case.name


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(0, 70), st.integers(1, 9), st.integers(6, 70))
def test_the_cpp_routes_are_the_definition(batch, chunk, extra, layers, width):
    for dtype in torch.float32, torch.bfloat16:
        assert ops.route_backend(CPU, dtype) is by_cpp
        for case in routes(Sizes(batch, chunk + extra, width, chunk, layers)):
            assert largest_error(case, CPU, dtype) <= TOLERANCE[dtype], case.name


def test_the_cpp_routes_give_the_same_bits_on_any_number_of_threads():
    def results(threads):
        torch.set_num_threads(threads)
        try:
            found = routes(Sizes(length=150))
            return [_values_and_gradients(case.fused, case.inputs(CPU, torch.float32)) for case in found]
        finally:
            torch.set_num_threads(1)

    torch.testing.assert_close(results(3), results(1), atol=0, rtol=0)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_routes_are_pytorchs(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(by_cpp, "library", by_cpp.library.__wrapped__)
    assert ops.route_backend(CPU, torch.float32) is by_torch
    check_kernels(Sizes(), CPU, torch.float32)


def test_a_library_is_built_once_and_again_when_its_source_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    for answer in 1, 1, 2:
        (tmp_path / "tiny.cpp").write_text(f'extern "C" int answer() {{ return {answer}; }}')
        assert cpp.build(tmp_path / "tiny.cpp").answer() == answer
    assert len(list((tmp_path / "a cache/ncp").iterdir())) == 2


def test_torch_kernels_are_pytorchs_and_sound_in_bf16():
    with using_kernels("torch"):
        assert (
            ops.route_backend(CPU, torch.bfloat16)
            is ops.route_backend(torch.device("cuda"), torch.bfloat16)
            is by_torch
        )
        check_kernels(Sizes(), CPU, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_before_a_run_passes_sound_kernels(dtype):
    for case in CASES.values():
        assert largest_error(case, CPU, dtype) <= TOLERANCE[dtype], case.name
    check_kernels(Sizes(), CPU, dtype)


def test_the_check_before_a_run_names_a_wrong_kernel(monkeypatch):
    pool = ncp.kernels.check.pool_norm
    monkeypatch.setattr(ncp.kernels.check, "pool_norm", lambda x, **options: pool(x.roll(1, 1), **options))
    with pytest.raises(InputError, match=r"the pooling kernel differs from its definition.*train\.kernels=torch"):
        check_kernels(Sizes(), CPU, torch.bfloat16)


def test_the_check_before_a_run_names_a_kernel_that_cannot_run(monkeypatch):
    monkeypatch.setattr(ncp.kernels.check, "pool_norm", lambda *_, **__: open("no/ptxas"))  # noqa: SIM115
    with pytest.raises(InputError, match=r"the pooling kernel cannot run on cpu: FileNotFound.*train\.kernels=torch"):
        check_kernels(Sizes(), CPU, torch.bfloat16)


@pytest.mark.slow
def test_the_triton_kernels_are_their_definitions_in_the_interpreter():
    pytest.importorskip("triton")
    run = subprocess.run([sys.executable, ROOT / "tests/support/interpreted.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    for result in found["results"]:
        assert result["errors"].keys() == CASES.keys()
        assert max(result["errors"].values()) <= TOLERANCE[getattr(torch, result["dtype"])], result
    assert len(found["launches"]) == 11, found["launches"]
    assert found["deep"] <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("capability", [80, 90])
def test_the_triton_kernels_compile_well_at_the_released_sizes(capability):
    pytest.importorskip("triton")
    from compiled_kernels import compile_all

    kernels = {each.name: each for each in compile_all(capability)}
    assert len(kernels) == 17
    assert [name for name, each in kernels.items() if each.spilled_bytes or not each.wide_loads] == []
    assert kernels["codes_search: nearest code"].tensor_cores


@pytest.mark.parametrize("name", CASES)
def test_each_kernel_traces_into_one_graph(name):
    compiled = torch.compile(CASES[name].fused, backend="aot_eager", fullgraph=True, dynamic=False)
    assert largest_error(replace(CASES[name], fused=compiled), CPU, torch.float32) <= TOLERANCE[torch.float32]
    torch.compiler.reset()


def test_frozen_sources_are_not_gathered_and_the_rest_once(monkeypatch):
    gathered, gather = [], ops.route_gather
    monkeypatch.setattr(ops, "route_gather", lambda *inputs: gathered.append(inputs[1].shape[3]) or gather(*inputs))
    torch.manual_seed(0)
    states = [torch.randn(2, 3, 8, dtype=torch.float64, requires_grad=wanted) for wanted in (False, True, False)]
    base, first, scale = (torch.randn(*shape, dtype=torch.float64) for shape in ((2, 7, 8), (3, 8), (8,)))

    def gradient(kind):
        sources, x = kind(states, 4, 7, 2, 1e-6), base
        for reader in range(4):
            x = sources.read(reader, Routing(x.sin(), first, first[:, :3], None, True), scale, scale)
        return torch.autograd.grad(x.sum(), states[1])

    torch.testing.assert_close(gradient(Sources), gradient(StackedSources))
    assert gathered == [1]


def test_the_kernels_folder_does_not_shadow_the_package_that_transformers_imports():
    assert not (ROOT / "kernels/__init__.py").exists()


def test_the_heads_weight_gradient_is_as_exact_in_many_slices_as_in_one():
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 32, generator=generator).bfloat16() for rows in (56 * 16, 200))
    targets = torch.randint(200, (len(hidden),), generator=generator)

    def gradient(loss, dtype):
        leaf = (weight / 8).to(dtype).requires_grad_()
        loss(hidden.to(dtype), leaf, targets, 0.0)[0].backward()
        return leaf.grad.double()

    exact = gradient(head_loss_definition, torch.float64)
    one, many = (
        (gradient(partial(head_loss, slice_rows=rows), torch.bfloat16) - exact).norm() for rows in (len(hidden), 16)
    )
    assert many < 1.4 * one
