"""The `eval` section, and `ncp eval --checkpoints`."""

import json
import math
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch
import yaml
from local_tasks import write_task
from runs import on_ranks, results, rows, saved_state
from stored_models import command, text_model

from ncp.analysis.benchmarks import run_benchmarks
from ncp.analysis.eval.suites import load_suite
from ncp.analysis.eval.task_loading import find_tasks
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
    found = json.loads(command("eval", run, "--checkpoints", "--limit", 3, "--json"))
    assert set(found["4"]) == {"eval/quiz@3", "eval/quiz/pick@3", "eval/quiz/last_word@3"}
    assert scores(run)[4] == scores(scored)[4] | found["4"]
    (folder := RunFolder(run)).claim()
    with pytest.raises(InputError, match="when it has stopped"):
        command("eval", run, "--checkpoints")
    folder.lock.release()
    with pytest.raises(InputError, match="does not go with --shots"):
        command("eval", run, "--checkpoints", "--shots", 2)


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
