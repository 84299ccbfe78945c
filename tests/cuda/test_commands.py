"""A model's whole life through the command line, on the null GPU and on real text."""

import json
import sysconfig
from pathlib import Path

import pytest
import torch
from runs import ncp, rows, saved_steps
from scenarios import (
    check_with_tf32,
    command,
    deep_routes_in_long_chunks,
    first_rank_of,
    fitted,
    joined,
    on_null_gpu,
    on_the_second_gpu,
    overlap_of_all_to_alls,
    post_mortem,
    scored_after_step_two,
    seen_in,
    speedrun_measurement,
)

pytestmark = pytest.mark.cuda
#: Heads that cuDNN takes, and a window that the sequences outgrow.
SMALL = ["model.width=128", "model.heads=2", "model.full_attention_every=2", "train.compile=false", "train.steps=4"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    shards, source = tmp_path_factory.mktemp("text") / "shards", Path(sysconfig.get_path("stdlib"), "email")
    ncp("tokenize", source, "--include", "*.py", "--train-vocab", 512, "--held-out", 0.2, "--out", shards)
    return shards


def train(*arguments, **options):
    return on_null_gpu("-m", "ncp.launch", "train", *arguments, **options)


@pytest.fixture(scope="module")
def base(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    said = train("tiny", *SMALL, f"data.paths={text}", f"run.dir={folder}").stdout
    assert "routes by Triton" in said
    (folder / "said").write_text(said)
    return folder


def test_ncp_190m_starts_saves_and_resumes(text, tmp_path):
    ours = [f"data.paths={text}", "data.tokenizer=null", "data.held_out.windows=0", f"run.dir={tmp_path}"]
    arguments = "ncp-190m", *ours, "train.batch_size=16", "checkpoint.keep=1"
    assert "cuda rank(s) in bfloat16; 1 micro-batch(es) of 16" in train(*arguments, "train.stop_at=1").stdout
    assert "Resuming from step 1" in train(*arguments, "train.stop_at=2").stdout
    assert saved_steps(tmp_path) == [2]
    for path in tmp_path.rglob("*.safetensors"):  # gigabytes
        path.unlink()


def test_ncp_190m_fills_eight_24_gb_cards_and_validates_probes_and_saves(text, tmp_path):
    """As the first of eight ranks, whose checkpoint has only its own files."""
    ours = [f"data.paths={text}", "data.tokenizer=null", "data.held_out.windows=4", f"run.dir={tmp_path}"]
    due = [f"log.{kind}_every=2" for kind in ("validate", "probe", "attention")]
    seen = seen_in(first_rank_of, 8, "train", "ncp-190m", *ours, *due, "train.stop_at=3", card="rtx-4090")
    assert saved_steps(tmp_path) == [3] and "probe/ntp" in rows(tmp_path)[0] and seen["retries"] == 0
    assert seen["pinned_bytes"] >= sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) > 2**28


def test_auto_is_refused_with_a_remedy_if_not_one_sequence_fits(text, tmp_path):
    ours = f"data.paths={text}", "data.tokenizer=null", "data.held_out.windows=0", f"run.dir={tmp_path}"
    result = train("ncp-190m", *ours, card="rtx-4090", taken_gib=17.5, check=False)
    assert result.returncode == 2 and "even with one sequence" in result.stderr and "Traceback" not in result.stderr


def test_groups_get_wider_if_nccl_takes_more_than_expected_and_the_first_ones_give_their_memory_back():
    greedy = {"NULL_GPU_PEER_BYTES": str(2**30)}
    seen = seen_in(fitted, "ncp-8.9b", ["train.recompute=full"], 64, card="a100-40", taken_gib=3, variables=greedy)
    assert seen["shards"] == [64, 64] and seen["nccl_bytes"] > 14 * 2**30
    assert seen["free"] / 2**30 == pytest.approx(39.4 - 0.5 - 3 - 7.5, abs=0.1)  # the context, others, one group


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="its own NCCL back end crashes with this allocator")
def test_cudas_own_allocator_can_be_chosen():
    asynchronous = {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert seen_in(fitted, "ncp-190m", [], 1, variables=asynchronous)["shards"] == [1, 1]


def test_matmuls_overlap_context_parallelisms_all_to_alls_and_debugging_checks_strides():
    seen = seen_in(overlap_of_all_to_alls, variables={"NCP_DEBUG": "1"})
    # Forward: queries with keys, values, the result. Backward: the result, values, queries with keys.
    assert [[count > 0 for count in each] for each in seen["matmuls"]] == [[True, False, False], [True, False, True]]
    assert seen["checks_strides"]


def test_a_post_mortem_has_nccls_flight_recorder(tmp_path):
    assert seen_in(post_mortem, tmp_path)["recorded"] == ["all_reduce"]


def test_the_run_says_what_would_speed_up_its_windows(base):
    assert "pip install 'ncp-pretrain[flash]'" in (base / "said").read_text()


def test_two_gpus_train_under_nccl_and_one_resumes(text, tmp_path):
    arguments = "tiny", *SMALL, f"data.paths={text}", f"run.dir={tmp_path}"
    assert "FSDP2 on 2 cuda rank(s)" in train(*arguments, "train.stop_at=2", gpus=2).stdout
    assert "Resuming from step 2" in train(*arguments).stdout
    assert saved_steps(tmp_path) == [2, 4]


@pytest.mark.parametrize("precision", ["bf16", "float32"])
def test_two_gpus_share_masked_rows_under_nccl(precision, text, tmp_path):
    settings = "train.context_parallel=2", "data.mask_documents=true", "model.kv_heads=1", "log.attention_every=2"
    said = train(
        "tiny", *SMALL, *settings, f"train.precision={precision}", f"data.paths={text}", f"run.dir={tmp_path}", gpus=2
    )
    assert "each sequence on 2 ranks" in said.stdout and saved_steps(tmp_path) == [4]


def test_a_speedrun_measures_each_gpu_as_a_worker():
    seen = seen_in(speedrun_measurement, gpus=2, card="rtx-4090")
    assert (seen["machine"], seen["devices"]) == ("2 x NVIDIA GeForce RTX 4090", ["0", "1"]) and seen["step"] > 0


def test_benchmarks_get_a_whole_copy_of_a_sharded_model_and_give_its_memory_back():
    seen = seen_in(scored_after_step_two, SMALL, 2)
    assert seen["copies"] == [["Parameter cuda:0 torch.bfloat16"]] * 2
    assert seen["memory"][1] == pytest.approx(seen["memory"][0], rel=0.02)


def test_float8_is_refused_on_an_a100(text, tmp_path):
    result = train(
        "tiny", "train.float8=true", f"data.paths={text}", f"run.dir={tmp_path}", card="a100-40", check=False
    )
    assert result.returncode == 2 and "needs an Ada or Hopper GPU" in result.stderr


def test_evaluation_builds_no_cudnn_plan(base, tmp_path):
    source = Path(sysconfig.get_path("stdlib"), "email/mime")
    seen = seen_in(command, "eval", base, "--text", source / "*.py", "--out", tmp_path / "results")
    assert seen["triton_launches"] > 0 and seen["cudnn_plans"] == 0


def test_decoding_builds_no_cudnn_plan(base):
    prompt = "def message_from_string(text): " * 120  # several pieces
    seen = seen_in(command, "generate", base, "--prompt", prompt, "--max-tokens", "20", "--temperature", "0")
    assert seen["syncs"] >= 20 and seen["cudnn_plans"] == 0


def test_grouped_keys_take_a_graft_and_decode(text, tmp_path):
    llama = "kv_heads=1", "pre_norm=true", "qk_norm=none", "encoder_layers=0", "concept_layers=0", "routes=none"
    data, base = f"data.paths={text}", tmp_path / "base"
    train("tiny", *SMALL, *(f"model.{each}" for each in llama), data, f"run.dir={base}")
    train("tiny", *SMALL, "graft.routes=all", f"train.init_from={base}", data, f"run.dir={tmp_path / 'graft'}")
    prompts = "--prompt", "def message_from_string(text): " * 12, "--prompt", "def"
    assert seen_in(command, "generate", tmp_path / "graft", *prompts, "--max-tokens", "8")["cudnn_plans"] == 0


@pytest.mark.parametrize("method", ["vq", "lora", "full"])
def test_adaptation(method, base, text, tmp_path):
    settings = f"adapt.method={method}", f"train.init_from={base}", f"train.reshard={method != 'lora'}"
    seen = seen_in(command, "train", "tiny", *SMALL, *settings, f"data.paths={text}", f"run.dir={tmp_path}")
    assert seen["triton_launches"] > 0 and saved_steps(tmp_path) == [4]


def test_a_drafter_trains_and_decodes_with_no_cudnn_plan(base, text, tmp_path):
    settings = "draft.layers=1", "draft.block=4", "draft.anchors=8", f"train.init_from={base}"
    train("tiny", *SMALL, *settings, f"data.paths={text}", f"run.dir={tmp_path}")
    seen = seen_in(command, "generate", base, "--draft", tmp_path, "--prompt", "def ", "--max-tokens", "20")
    assert seen["launches"] > 0 and seen["cudnn_plans"] == 0


def test_torch_kernels_launch_nothing_of_tritons(text, tmp_path):
    settings = "train.kernels=torch", "train.compile=null", f"data.paths={text}", f"run.dir={tmp_path}"
    seen = seen_in(command, "train", "tiny", *SMALL, *settings)
    assert seen["aten_launches"] > 0 and seen["triton_launches"] == 0


def test_a_model_on_the_second_gpu_launches_there():
    seen = seen_in(on_the_second_gpu, gpus=2)  # which checks the device of every launch
    assert seen["triton_launches"] > 50 and seen["current"] == 0


def test_the_largest_tiles_fit_the_shared_memory_of_a_small_card():
    assert seen_in(deep_routes_in_long_chunks, card="rtx-4090")["triton_launches"] > 200


def test_the_check_before_a_run_turns_tf32_off_for_itself_alone():
    seen = seen_in(check_with_tf32, variables={"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"})
    assert (seen["before"], seen["during"], seen["after"]) == (True, ["ieee"], True)


def test_nccl_has_a_finite_time_out_and_triton_a_local_cache(tmp_path):
    unset = {"TRITON_CACHE_DIR": None, "TORCHINDUCTOR_CACHE_DIR": None, "TMPDIR": str(tmp_path)}
    seen = seen_in(joined, variables=unset)
    assert (seen["backend"], seen["minutes"]) == ("nccl", [90, 90])
    assert Path(seen["cache"]).is_relative_to(tmp_path)


def test_running_out_of_memory_gets_a_message(text, tmp_path):
    settings = *SMALL, "train.batch_size=2000", f"data.paths={text}", f"run.dir={tmp_path}"
    result = train("tiny", *settings, "model.ffn_width=32768", card="rtx-4090", check=False)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "out of memory" in result.stderr and "train.micro_batch_size" in result.stderr


@pytest.mark.parametrize("nproc", ["null", "8"])
def test_an_old_driver_is_refused_with_the_build_to_install(nproc, text, tmp_path):
    settings = f"data.paths={text}", f"run.dir={tmp_path / 'run'}", f"launch.nproc={nproc}"
    result = train("tiny", *settings, gpus=8, driver=12_040, check=False)
    assert result.returncode == 2 and not (tmp_path / "run").exists()
    assert result.stderr.count("the driver runs CUDA 12.4. Install torch==") == 1 and "+cu126" in result.stderr


def test_an_old_driver_of_a_blackwell_card_is_told_of_a_build_with_its_kernels():
    check = "from ncp.train.distributed.node import usable_gpus; usable_gpus()"
    result = on_null_gpu("-c", check, driver=12_080, variables={"NULL_GPU_CAPABILITY": "120"}, check=False)
    assert "+cu129" in result.stderr


def test_with_an_old_driver_the_cpu_can_be_asked_for(text, tmp_path):
    settings = "train.steps=1", f"data.paths={text}", f"run.dir={tmp_path}"
    assert "1 cpu rank(s)" in train("tiny", *settings, driver=12_040, variables={"CUDA_VISIBLE_DEVICES": ""}).stdout


GPU_CHECK = Path(__file__).parents[2] / "bench/gpu_check.py"


def test_gpu_check_refuses_an_old_driver(tmp_path):
    result = on_null_gpu(GPU_CHECK, "--logs", tmp_path, driver=12_040, check=False)
    assert result.returncode and "+cu126" in result.stderr and "Traceback" not in result.stderr


def test_every_part_of_gpu_check_runs_on_24_gb_cards(tmp_path):
    """Its verdicts mean nothing here, as every value is 0."""
    from gpu_check import STAGES

    result = on_null_gpu(GPU_CHECK, "--logs", tmp_path, card="rtx-4090", gpus=2, check=False)
    print(result.stdout, result.stderr)
    for part in (part for stage in STAGES for part in stage):
        rows = [json.loads(line) for line in (tmp_path / f"{part}.jsonl").read_text().splitlines()]
        assert f"{part}: done" in result.stderr and "Traceback" not in (tmp_path / f"{part}.log").read_text(), part
        assert bool(rows) != part.startswith("warm-"), part
        assert not any("out of memory" in row[1] or row[2] == "skipped" for row in rows), rows
