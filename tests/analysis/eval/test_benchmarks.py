import json
import math
import os
import socket
from dataclasses import asdict
from pathlib import Path

import lm_eval.tasks
import pytest
import torch
import yaml
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from local_tasks import KINDS, write_task
from model_workers import evaluate_on_ranks
from runs import ncp as run_ncp
from runs import on_ranks
from stored_models import OLMO3, command, text_model

import ncp.model.hf  # noqa: F401
from ncp.analysis.benchmarks import run_benchmarks
from ncp.analysis.eval import task_loading
from ncp.analysis.eval.evaluation import Request, evaluate
from ncp.analysis.eval.suites import Benchmark, bundled_suites, load_suite
from ncp.errors import InputError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("model") / "model", context=40)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return {kind: write_task(folder, kind) for kind in KINDS}


@pytest.fixture(scope="module")
def built_in():
    """The folders of lm-eval that our suites use: reading them all takes seconds."""
    names = "gsm8k benchmarks minerva_math humaneval mbpp arc sciq mmlu/default piqa hellaswag lambada winogrande"
    folders = [Path(lm_eval.tasks.__file__).parent / name for name in names.split()]
    return TaskManager(include_path=folders, include_defaults=False).task_index


@pytest.fixture(autouse=True)
def few_built_in(monkeypatch, built_in, tmp_path):
    monkeypatch.setattr(task_loading, "_built_in", lambda: built_in)
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Libraries swallow the errors of their own reports home, so attempts are counted."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("tests have no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not attempts


def leaves(value):
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize("changes", [OLMO3, {}], ids=["transformers_olmo3", "wrapped_ncp"])
def test_every_answer_is_that_of_lm_evals_transformers_back_end(tmp_path, tasks, changes):
    folder = text_model(tmp_path / "model", context=40, **changes)
    ours = run_benchmarks(folder, tasks=list(tasks.values()), shots=1, batch_tokens=150)["tasks"]
    # Its padded batches do not stop at a string as exactly, so it goes one request at a time.
    peer = HFLM(str(folder), batch_size=1, device="cpu")
    peer.get_model_info = dict  # it would ask the Hub
    manager = TaskManager(include_defaults=False)
    theirs = simple_evaluate(peer, tasks=list(tasks.values()), num_fewshot=1, task_manager=manager)
    assert ours["pick"]["truncated"] and ours["write"]["truncated"]
    for name, row in ours.items():
        for key in "arguments", "resps":
            found, expected = (
                [leaves(each[key]) for each in rows] for rows in (row["samples"], theirs["samples"][name])
            )
            assert leaves(found) == (pytest.approx(leaves(expected), abs=2e-3) if key == "resps" else leaves(expected))
        assert row["score"] == pytest.approx(theirs["results"][name][f"{row['metric']},none"], rel=1e-5)
    assert ours["pick"]["stderr"] == theirs["results"]["pick"]["acc_stderr,none"]


def write_suite(path, **rows):
    path.write_text(yaml.safe_dump({"tasks": rows}, sort_keys=False))
    return str(path)


def test_a_suite_fixes_shots_and_metrics_and_averages_equally(model, tmp_path):
    write_task(tmp_path / "own", "few", "pick", examples=4, tag="both")
    write_task(tmp_path / "own", "many", "pick", examples=15, tag="both")
    write_task(tmp_path / "own", "letter")
    suite = write_suite(
        tmp_path / "mine.yaml",
        both={"shots": 2, "metric": "acc_norm"},
        other={"task": "own/letter.yaml", "shots": 0, "metric": "acc"},
    )
    printed = command("eval", model, "--suite", suite, "--task-folder", tmp_path / "own")
    (folder,) = (tmp_path / "evals").iterdir()
    results = json.loads((folder / "results.json").read_text())
    both, other = results["tasks"]["mine/both"], results["tasks"]["mine/other"]
    samples = [json.loads(line) for line in (folder / both["samples_file"]).read_text().splitlines()]
    assert all(each["arguments"][0][0].count("\n\n") == 2 for each in samples)

    parts = [torch.tensor([each["acc_norm"] for each in samples if each["task"] == name]) for name in ("few", "many")]
    assert both["score"] == pytest.approx(sum(part.mean() for part in parts) / 2)
    assert both["stderr"] == pytest.approx(math.sqrt(sum(part.var() / len(part) for part in parts)) / 2)
    average = results["suites"]["mine"]
    assert average["score"] == pytest.approx((both["score"] + other["score"]) / 2)
    assert f"{average['score']:.4f} ± {average['stderr']:.4f}" in printed
    assert (both["examples"], both["shots"], results["finished"]) == (19, 2, True)
    with pytest.raises(InputError, match="overwrites nothing"):
        command("eval", model, "--suite", suite, "--out", folder)


def test_a_group_outside_a_suite_is_averaged_as_lm_eval_defines(model, tmp_path):
    write_task(tmp_path / "own", "few", "pick", examples=4), write_task(tmp_path / "own", "many", "pick", examples=15)
    group = {
        "group": "all",
        "task": ["few", "many"],
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}],
    }
    (tmp_path / "own" / "all.yaml").write_text(yaml.safe_dump(group))
    row = run_benchmarks(model, tasks=["all"], task_folder=tmp_path / "own")["tasks"]["all"]
    assert row["score"] == pytest.approx(sum(each["acc"] for each in row["samples"]) / 19)


@pytest.mark.slow
def test_two_ranks_give_what_one_gives(model, tasks, tmp_path):
    sampling = {"generation_kwargs": {"until": ["e"], "max_gen_toks": 9, "do_sample": True, "temperature": 1.0}}
    lone = write_task(tmp_path, "lone", "pick", examples=1)
    sampled = write_task(tmp_path, "sampled", "write", repeats=2, **sampling)
    (tmp_path / "text.txt").write_text("The lazy dog went home. " * 90)
    asked = {"texts": [str(tmp_path / "text.txt")], "tasks": [tasks["pick"], lone, sampled], "batch_tokens": 50}
    one = evaluate(Request(model, out=tmp_path / "one", **asked))
    first, second = on_ranks(2, evaluate_on_ranks, Request(model, out=tmp_path / "two", **asked))
    assert (first | {"out": one["out"]}, second) == (one, None)
    for file in (tmp_path / "one").glob("*.jsonl"):
        assert (tmp_path / "two" / file.name).read_text() == file.read_text()
    draws = [json.loads(line)["resps"][0] for line in (tmp_path / "one/03-sampled.jsonl").read_text().splitlines()]
    assert any(first != second for first, second in draws)


@pytest.mark.cluster
def test_the_command_starts_its_ranks(model, tasks):
    arguments = "eval", model, "--json", "--batch-tokens", 50, "--task", tasks["pick"]
    assert json.loads(run_ncp(*arguments, "--nproc", 2).stdout)["tasks"] == json.loads(command(*arguments))["tasks"]


def test_generated_code_runs_only_when_asked_for(model, tmp_path):
    file = Path(write_task(tmp_path / "own", "runs", "write", unsafe_code=True))
    file.write_text(file.read_text() + "process_results: !function runner.judge\n")
    (file.parent / "runner.py").write_text("open('imported', 'w')\njudge = lambda doc, texts: {'exact_match': 1}\n")
    (file.parent / "group.yaml").write_text("group: hides\ntask: [{task: runs, num_fewshot: 0}]\n")
    for asked in {"tasks": [str(file)]}, {"tasks": ["hides"], "task_folder": file.parent}, {"suites": ["code"]}:
        with pytest.raises(InputError, match="--run-code"):
            run_benchmarks(model, **asked)
    assert not Path("imported").exists() and os.environ["HF_ALLOW_CODE_EVAL"] == "0"
    assert run_benchmarks(model, tasks=[str(file)], run_code=True)["tasks"]["runs"]["score"] == 1


@pytest.mark.parametrize("name", bundled_suites())
def test_the_bundled_suites_name_tasks_and_metrics_that_lm_eval_has(built_in, name):
    for benchmark in load_suite(name)[1].values():
        configs = [each for each in task_loading._configs(benchmark.task, built_in) if "group" not in each]
        metric, _, wanted_filter = benchmark.metric.partition(",")
        assert configs
        for config in configs:
            stated = [each["metric"].rpartition(".")[2] for each in config["metric_list"]]
            stated += ["answer_bits_per_byte"] * (config.get("output_type") in ("multiple_choice", "loglikelihood"))
            assert {"pass@1": "pass_at_k"}.get(metric, metric) in stated
            assert wanted_filter in [each["name"] for each in config.get("filter_list", [{"name": ""}])]
            assert config.get("num_fewshot") != 0 or not benchmark.shots
            assert bool(config.get("unsafe_code")) == (name == "code")


def test_gsm8k_is_asked_with_eight_shots_and_judged_by_its_last_number(model, tmp_path):
    for subset in "main", "p1":
        (tmp_path / "data" / subset).mkdir(parents=True)
        document = {"question": f"How many {subset}?", "answer": "1,200 + 34\n#### 1,234"}
        (tmp_path / "data" / subset / "test.jsonl").write_text(json.dumps(document))
    configs = [{"config_name": each, "data_files": [{"split": "test", "path": f"{each}/*"}]} for each in ("main", "p1")]
    (tmp_path / "data" / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    row = load_suite("maths")[1]["gsm_symbolic"]
    here = {"dataset_path": str(tmp_path / "data"), "dataset_kwargs": {"cache_dir": str(tmp_path / "cache")}}
    loaded = task_loading.load_tasks(
        {"gsm": Benchmark(row.task, row.shots, row.metric, row.settings | here, ["main", "p1"])}
    )
    for subset, task in zip(("main", "p1"), loaded["gsm"]["tasks"].values(), strict=True):
        task.build_all_requests()
        prompt, options = task.instances[0].args
        assert prompt.count("\nAnswer:") == 9 and prompt.endswith(f"\n\nQuestion: How many {subset}?\nAnswer:")
        assert (options["do_sample"], options["max_gen_toks"], options["until"][0]) == (False, 512, "Question:")
        task.instances[0].resps = [" First 12, so $1,234."]
        task.apply_filters()
        answer = task.instances[0].filtered_resps[row.metric.partition(",")[2]]
        assert task.process_results(task.instances[0].doc, [answer]) == {"exact_match": 1}

    brief = asdict(row) | {"subsets": ["main", "p1"]}
    brief["settings"] |= here | {"generation_kwargs": {"max_gen_toks": 2}}
    found = run_benchmarks(model, [write_suite(tmp_path / "brief.yaml", gsm=brief)])["tasks"]["brief/gsm"]
    assert (list(found["parts"]), found["examples"], found["shots"]) == (["gsm8k_cot_main", "gsm8k_cot_p1"], 2, 8)
    assert {each["doc"]["question"] for each in found["samples"]} == {"How many main?", "How many p1?"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"generation_kwargs": {"max_gen_toks": 40}}, "raise --context"),
        ({"generation_kwargs": {"max_gen_toks": 4, "num_beams": 3}}, "num_beams"),
        ({"doc_to_text": "{{nothing}}"}, "nothing"),
        ({"dataset_kwargs": {"data_files": "absent.jsonl"}}, "absent.jsonl"),
        ({"num_fewshot": 0}, "takes no shots"),
    ],
)
def test_a_task_that_cannot_run_is_named_with_the_cause(model, tmp_path, changes, cause):
    with pytest.raises(InputError, match=f"faulty.*{cause}"):
        run_benchmarks(model, tasks=[write_task(tmp_path, "faulty", "write", **changes)], shots=1)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"task": "arc_esy", "shots": 0, "metric": "acc"}, "did you mean arc_easy"),
        ({"task": "pick.yaml", "shots": 0, "metric": "f1"}, "no metric f1, only acc, acc_norm"),
        ({"task": "none.yaml", "shots": 0, "metric": "acc"}, "no task file"),
        ({"shot": 0, "metric": "acc"}, "did you mean shots"),
        ({"shots": "five", "metric": "acc"}, "shots must be of type int"),
        ({"shots": 0}, "both shots and metric"),
    ],
)
def test_a_faulty_suite_is_refused(model, tmp_path, row, cause):
    write_task(tmp_path, "pick")
    with pytest.raises(InputError, match=cause):
        run_benchmarks(model, [write_suite(tmp_path / "suite.yaml", row=row)])


def test_the_metric_library_reports_nothing_and_follows_the_offline_switch(tmp_path, monkeypatch):
    import evaluate
    from huggingface_hub import constants

    from ncp.analysis.eval.task_loading import choose, load_tasks

    monkeypatch.setattr(evaluate.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", False)
    reported, chosen = [], choose([], [write_task(tmp_path, "pick")]).benchmarks
    monkeypatch.setattr(evaluate.loading, "head_hf_s3", lambda *arguments, **_: reported.append(arguments))
    load_tasks(chosen)
    evaluate.loading.increase_load_count("code_eval", "metric")
    assert not reported and not evaluate.config.HF_EVALUATE_OFFLINE
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    load_tasks(chosen)
    assert evaluate.config.HF_EVALUATE_OFFLINE
