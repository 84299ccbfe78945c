"""The `eval` section, and `ncp eval --checkpoints`."""

import json
import math
import os
import random
import shutil
import signal
import sysconfig
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from local_tasks import write_task
from runs import on_ranks, results, rows, saved_state
from stored_models import command, text_model

from ncp.analysis.benchmarks import run_benchmarks
from ncp.analysis.eval.evaluation import Evaluation, Request, evaluate
from ncp.analysis.eval.suites import load_suite
from ncp.analysis.eval.task_loading import find_tasks
from ncp.analysis.eval.worker_pool import WorkerPool
from ncp.errors import InputError
from ncp.launch import load_recipe
from ncp.model import TextModel
from ncp.train import train
from ncp.train.folder import RunFolder

BITS = "answer_bits_per_byte"


def write_suite(folder, name, tasks, metric=BITS):
    rows = {Path(each).stem: {"task": each, "shots": 0, "metric": metric} for each in tasks}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"tasks": rows}))
    return str(folder / f"{name}.yaml")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    source = Path(sysconfig.get_path("stdlib"), "json", "*.py")
    command("tokenize", source, "--train-vocab", 300, "--out", folder / "shards")
    write_suite(folder, "quiz", [write_task(folder, "pick"), write_task(folder, "last_word")])
    return folder


def keys(project, run, *more):
    sizes = "model.width=16", "model.ffn_width=16", "data.seq_len=64", "train.batch_size=2", "data.held_out.windows=2"
    steps = "train.steps=5", "checkpoint.keep=null", "checkpoint.every=2"
    return [*sizes, *steps, f"data.paths={project / 'shards'}", f"run.dir={run}", *more]


def scores(run):
    found = {row["step"]: {key: value for key, value in row.items() if key.startswith("eval/")} for row in rows(run)}
    return {step: each for step, each in found.items() if each}


@pytest.fixture(scope="module")
def scored(project):
    train(load_recipe("tiny", keys(project, project / "scored", f"eval.suites={project}/quiz.yaml", "eval.every=2")))
    return project / "scored"


def test_scores_are_those_of_the_checkpoints_and_leave_training_as_it_is(project, scored, tmp_path):
    found = run_benchmarks(scored / "checkpoints/step-00000002", [str(project / "quiz.yaml")])
    expected = {f"eval/{name}": each["score"] for name, each in (found["suites"] | found["tasks"]).items()}
    assert list(scores(scored)) == [2, 4, 5] and scores(scored)[2] == pytest.approx(expected)
    command("train", "tiny", *keys(project, tmp_path))
    torch.testing.assert_close(saved_state(tmp_path), saved_state(scored), atol=0, rtol=0)

    logged = results(tmp_path)
    said = command("eval", tmp_path, "--checkpoints", "--suite", project / "quiz.yaml")
    assert (
        scores(tmp_path) == {step: pytest.approx(each) for step, each in scores(scored).items()} and "quiz/pick" in said
    )
    assert logged[-1].items() <= results(tmp_path)[-1].items()
    command("report", tmp_path, scored, "--out", tmp_path / "both.html", "--plots", tmp_path / "plots")
    assert f"{scores(scored)[5]['eval/quiz']:.4f}" in (tmp_path / "both.html").read_text()
    assert "quiz/pick" in (tmp_path / "plots/benchmarks.svg").read_text()


def test_checkpoints_take_the_runs_own_benchmarks_and_wait_for_its_job(scored, tmp_path):
    run = shutil.copytree(scored, tmp_path / "run")
    found = json.loads(command("eval", run, "--checkpoints", "--limit", 3, "--json", "--trust-code"))
    assert set(found["4"]) == {"eval/quiz@3", "eval/quiz/pick@3", "eval/quiz/last_word@3"}
    assert scores(run)[4] == scores(scored)[4] | found["4"]
    (folder := RunFolder(run)).claim()
    with pytest.raises(InputError, match="when it has stopped"):
        command("eval", run, "--checkpoints")
    folder.lock.release()
    with pytest.raises(InputError, match="does not go with --shots"):
        command("eval", run, "--checkpoints", "--shots", 2)


def test_checkpoints_run_the_files_that_a_run_names_only_if_trusted(project, tmp_path):
    task, mark = Path(write_task(tmp_path, "pick")), tmp_path / "ran"
    task.write_text(task.read_text().replace("'{{question}}:'", "!function helper.text"))
    (tmp_path / "helper.py").write_text(f"def text(doc):\n    open({str(mark)!r}, 'w').close()\n    return 'a'\n")
    train(load_recipe("tiny", keys(project, tmp_path / "run", f"eval.tasks={task}", "train.steps=1")))
    mark.unlink()
    with pytest.raises(InputError, match=r"pick\.yaml.*--trust-code"):
        command("eval", tmp_path / "run", "--checkpoints")
    assert not mark.exists()
    command("eval", tmp_path / "run", "--checkpoints", "--trust-code")
    assert mark.exists()


def test_checkpoints_replace_no_score(scored, tmp_path):
    run = shutil.copytree(scored, tmp_path / "run")
    command("eval", run, "--checkpoints", "--trust-code", "--precision", "bf16")
    other = write_suite(tmp_path, "quiz", [write_task(tmp_path, "pick", examples=3)])
    command("eval", run, "--checkpoints", "--suite", other)
    for step, before in scores(scored).items():
        after = scores(run)[step]
        assert before.items() <= after.items() and after.keys() - before.keys() == {f"{key}@bf16" for key in before}


def interrupt_benchmarks(patch, run, step, interruption):
    real = WorkerPool._work

    def work(pool, job):
        if rows(run)[-1]["step"] == step:
            interruption()
        return real(pool, job)

    patch.setattr(WorkerPool, "_work", work)


def stop():
    signal.raise_signal(signal.SIGTERM)


def crash():
    raise KeyboardInterrupt


@pytest.mark.parametrize(("step", "interruption"), [(5, stop), pytest.param(2, crash, marks=pytest.mark.slow)])
def test_the_same_command_finishes_interrupted_benchmarks(project, scored, tmp_path, monkeypatch, step, interruption):
    recipe = load_recipe("tiny", keys(project, tmp_path, f"eval.suites={project}/quiz.yaml", "eval.every=2"))
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        interrupt_benchmarks(patch, tmp_path, step, interruption)
        train(recipe)
    assert step not in scores(tmp_path) and "paused" in command("status", tmp_path)
    for path in tmp_path.glob("checkpoints/step-00000005/optimizer*"):
        path.unlink()
    train(recipe)
    assert results(tmp_path) == results(scored) and "finished" in command("status", tmp_path)


@pytest.mark.slow
def test_a_benchmark_that_keeps_crashing_does_not_keep_the_run_from_going_on(project, tmp_path, monkeypatch):
    recipe = load_recipe("tiny", keys(project, tmp_path, f"eval.suites={project}/quiz.yaml", "eval.every=4"))
    interrupt_benchmarks(monkeypatch, tmp_path, 4, crash)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(recipe)
    assert train(recipe) == 5 and list(scores(tmp_path)) == [5]


def test_a_bootstrapped_metric_forks_nothing_and_leaves_the_callers_state(project, tmp_path, monkeypatch):
    task = write_task(tmp_path, "last_word", metric_list=[{"metric": "perplexity", "aggregation": "perplexity"}])
    monkeypatch.delenv("DISABLE_MULTIPROC", raising=False)
    monkeypatch.setattr(os, "fork", crash)
    recipe = load_recipe("tiny", keys(project, tmp_path / "run", f"eval.tasks={task}", "train.steps=1"))
    random.seed(5), np.random.seed(5)
    train(recipe)
    assert (random.random(), np.random.rand()) == (random.Random(5).random(), np.random.RandomState(5).rand())
    assert list(scores(tmp_path / "run")) == [1] and "DISABLE_MULTIPROC" not in os.environ


def test_evaluations_share_no_folder_and_an_interrupted_one_can_be_repeated(project, scored, tmp_path, monkeypatch):
    out = tmp_path / "out"
    request = Request(scored, suites=[str(project / "quiz.yaml")], out=out)
    rival, real = Evaluation(replace(request, limit=2)), WorkerPool._work

    def work(pool, job):
        with pytest.raises(InputError, match="another job"):
            rival.run(pool)
        return crash() if (out / "results.json").exists() else real(pool, job)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WorkerPool, "_work", work)
        evaluate(request)
    with pytest.raises(InputError, match="overwrites nothing"):
        evaluate(rival.request)
    finished = evaluate(request)
    with pytest.raises(InputError, match="overwrites nothing"):
        rival.run(WorkerPool(TextModel.load(scored).model))
    assert json.loads((out / "results.json").read_text()) == finished and finished["finished"]
    assert sorted(os.listdir(out)) == ["01-quiz-last_word.jsonl", "02-quiz-pick.jsonl", "results.json"]


@pytest.mark.slow
def test_two_ranks_score_alike_and_outlast_a_task_that_fails(project, scored, tmp_path):
    broken = write_task(tmp_path, "broken", "write", generation_kwargs={"max_gen_toks": 9999})
    more = f"eval.suites={project}/quiz.yaml", "eval.every=2", f"eval.tasks={broken}"
    assert on_ranks(2, train, load_recipe("tiny", keys(project, tmp_path / "run", *more))) == [5, 5]
    assert scores(tmp_path / "run") == {step: pytest.approx(each, rel=1e-3) for step, each in scores(scored).items()}


def test_a_failing_benchmark_never_ends_a_run(project, tmp_path):
    broken = write_task(tmp_path, "broken", "write", generation_kwargs={"max_gen_toks": 9999})
    arguments = keys(project, tmp_path / "run", f"eval.tasks=[{broken},{write_task(tmp_path, 'pick')}]", "eval.every=2")
    assert "No score for broken" in command("train", "tiny", *arguments, "train.stop_at=2")
    (tmp_path / "pick.jsonl").unlink()
    assert "No score for pick" in command("train", tmp_path / "run")
    assert {step: list(each) for step, each in scores(tmp_path / "run").items()} == {2: ["eval/pick"]}
    assert rows(tmp_path / "run")[-1]["step"] == 5


@pytest.mark.slow
def test_a_wrong_name_shows_before_training_and_before_the_queue(project, tmp_path):
    for name, options in ("train", []), ("submit", ["--dry-run"]):
        with pytest.raises(InputError, match="no task arc_esay; did you mean arc_easy"):
            command(name, "tiny", *keys(project, tmp_path, "eval.tasks=arc_esay"), *options)
    assert not (tmp_path / "metrics.jsonl").exists()
    with pytest.raises(InputError, match=r"set eval\.run_code=true"):
        command("submit", "tiny", *keys(project, tmp_path, "eval.suites=code"), "--dry-run")
    assert find_tasks(load_suite("small")[1], None, False)


@pytest.mark.parametrize("target", ["label", "{{choices[label]}}"])
def test_bits_per_byte_of_the_right_answer_are_the_plain_definition(tmp_path, target):
    loaded = TextModel.load(text_model(tmp_path / "model", 256))
    suite = write_suite(tmp_path, "quiz", [write_task(tmp_path, "pick", doc_to_target=target)])
    bits = []
    for example in map(json.loads, (tmp_path / "pick.jsonl").read_text().splitlines()):
        prompt, answer = f"{example['question']}:", f" {example['choices'][example['label']]}"
        ids, given = torch.tensor(loaded.encode(prompt + answer)), len(loaded.encode(prompt))
        logs = loaded.model(ids[None]).logits[0, given - 1 : -1].log_softmax(-1).gather(1, ids[given:, None])
        bits.append(-logs.sum().item() / math.log(2) / len(answer.encode()))
    assert run_benchmarks(loaded, [suite])["suites"]["quiz"]["score"] == pytest.approx(sum(bits) / len(bits))
    with pytest.raises(InputError, match="needs a task that scores answers"):
        run_benchmarks(loaded, [write_suite(tmp_path, "other", [write_task(tmp_path, "write")])])
