import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from local_tasks import write_task
from model_workers import evaluate_on_ranks
from models import PLAIN
from runs import on_ranks, rows, run
from stored_models import TEXT, command, small_tokenizer, text_model

from ncp.analysis.benchmarks import run_benchmarks
from ncp.analysis.eval.evaluation import Request
from ncp.errors import InputError
from ncp.model import load_model
from ncp.model.storage.loading import open_model
from ncp.train.datasets import dataset_of_run

CONTEXT = 22


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("model") / "model", CONTEXT)


def measured(*arguments):
    (found,) = json.loads(command("eval", *arguments, "--json"))["losses"].values()
    return found


def write_documents(path, texts):
    path.write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    return path


@pytest.mark.parametrize("batch_tokens", [1, 100])
def test_the_loss_on_shards_is_the_plain_definition(model, tmp_path, batch_tokens):
    texts = [TEXT, "日本語のテキスト" * 3, TEXT[:41]]
    tokenizer, network = small_tokenizer(), load_model(model)
    ids = torch.tensor([token for text in texts for token in (*tokenizer.encode(text), 0)])
    ids.numpy().astype("<u2").tofile(tmp_path / "raw.npy")
    windows = [each for each in ids.split(CONTEXT) if len(each) > 1]
    losses = [
        F.cross_entropy(network(each[None]).logits[0, :-1], each[1:], reduction="none").detach() for each in windows
    ]
    found = measured(model, "--shards", tmp_path / "raw.npy", "--batch-tokens", batch_tokens)

    nats, targets = torch.cat(losses), torch.cat([each[1:] for each in windows])
    assert (found["tokens"], found["loss"]) == (len(nats), pytest.approx(float(nats.mean())))
    assert found["perplexity"] == pytest.approx(float(nats.mean().exp()), rel=1e-5)
    given = sum(len(tokenizer.backend.id_to_token(token)) for token in ids[::CONTEXT].tolist() if token)
    assert found["bytes"] == len("".join(texts).encode()) - given
    assert found["bits_per_byte"] == pytest.approx(float(nats[targets != 0].sum()) / math.log(2) / found["bytes"])
    assert found["probes"]["probe/ntp"] == pytest.approx(found["loss"])


def test_the_loss_by_position_is_the_plain_definition(model, tmp_path):
    ids = torch.randint(1, 290, (5, 70), generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "ids.npy", ids.numpy())
    logits = load_model(model)(ids).logits.detach()
    losses = F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
    arguments = model, "--shards", tmp_path / "ids.npy", "--context", 70
    found = measured(*arguments)["by_position"]
    assert [(each["from"], each["to"]) for each in found] == [(1, 16), (17, 32), (33, 64), (65, 128)]
    for each in found:
        span = losses[:, each["from"] - 1 : each["to"]]
        expected = span.numel(), float(span.mean()), float(span.mean(1).std()) / 5**0.5
        assert (each["tokens"], each["loss"], each["loss_stderr"]) == pytest.approx(expected, rel=1e-4)
    assert "33 to 64" in command("eval", *arguments)


def test_the_standard_error_is_that_of_the_windows(model, tmp_path):
    ids = np.random.default_rng(0).integers(1, 290, (40, CONTEXT))
    np.save(tmp_path / "ids.npy", ids)
    tokens = torch.from_numpy(ids[2::4].copy())
    means = (
        F.cross_entropy(load_model(model)(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none").detach().mean(1)
    )
    found = measured(model, "--shards", tmp_path / "ids.npy", "--limit", 10)
    assert (found["loss"], found["loss_stderr"]) == pytest.approx(
        (float(means.mean()), float(means.std()) / 10**0.5), rel=1e-4
    )


def test_bits_per_byte_on_text_are_lm_evals(model, tmp_path):
    task = write_task(tmp_path, "whole")
    row = run_benchmarks(model, tasks=[task])["tasks"]["whole"]
    texts = [each["target"] for each in row["samples"]]
    found = measured(model, "--text", write_documents(tmp_path / "text.jsonl", [*texts, " "]))
    assert found["bits_per_byte"] == pytest.approx(row["score"], rel=1e-5)
    assert found["tokens"] == sum(len(small_tokenizer().encode(each)) for each in texts) > 9 * CONTEXT


def test_a_text_shorter_than_a_chunk_has_a_loss_and_no_forecast(model, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    found = measured(model, "--text", tmp_path / "a.txt")
    assert (found["tokens"], found["loss_stderr"], found["probes"]["probe/forecast_error"]) == (1, None, None)
    assert "Concept probes" in command("eval", model, "--text", tmp_path / "a.txt")
    assert "Concept probes" not in command(
        "eval", text_model(tmp_path / "plain", **PLAIN), "--text", tmp_path / "a.txt"
    )


def test_a_run_gets_the_loss_and_probes_that_it_logged(shards, tmp_path):
    trained = run(shards, tmp_path / "run", {"train.steps": 3})
    logged = {key: value for row in rows(trained) if row["step"] == 3 for key, value in row.items()}
    found = measured(trained)
    assert found["loss"] == pytest.approx(logged["val/ntp"]) and found["bits_per_byte"] is None
    assert "probe/ntp_other_concepts" in found["probes"]
    assert found["probes"] == pytest.approx({key: logged[key] for key in found["probes"]}, rel=1e-4)


def test_a_limit_spreads_over_a_runs_held_out_windows(shards, tmp_path):
    trained = run(shards, tmp_path / "run", {"train.steps": 3, "data.held_out.windows": 6})
    network, stored = load_model(trained), open_model(trained)
    held_out = dataset_of_run(stored, "").held_out(0, 1).tokens
    windows = torch.from_numpy(held_out[[1, 4]]).long()  # the middles of two halves
    expected = F.cross_entropy(network(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())
    assert measured(trained, "--limit", 2)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert measured(trained, "--limit", 50) == measured(trained)


def test_a_tokenized_folder_is_measured_on_its_held_out_split(model, tmp_path):
    text = write_documents(tmp_path / "text.jsonl", [f"{number} {TEXT}" for number in range(40)])
    command("tokenize", text, "--out", tmp_path / "same", "--tokenizer", model, "--held-out", 0.2)
    assert "same (held out)" in command("eval", model, "--shards", tmp_path / "same")
    assert measured(model, "--shards", tmp_path / "same") == measured(model, "--shards", tmp_path / "same/held-out")
    command("tokenize", text, "--out", tmp_path / "other", "--train-vocab", 285)
    with pytest.raises(InputError, match="is not that of the shards"):
        measured(model, "--shards", tmp_path / "other")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ('{"text": "a"}\n{"body": "b"}\n', ["--text", "a.jsonl"], "line 2"),
        ('{"text": " "}\n', ["--text", "a.jsonl"], "nothing to predict"),
        ("", ["--shards", "a.jsonl"], "not a token shard"),
        ("", [], "no held-out set"),
    ],
)
def test_bad_data_is_named(model, tmp_path, monkeypatch, content, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(InputError, match=cause):
        command("eval", model, *options)


def test_bad_data_on_the_way_ends_every_rank(model, tmp_path):
    text = write_documents(tmp_path / "text.jsonl", [TEXT] * 12)
    text.write_text(text.read_text() + "{broken\n")
    failures = on_ranks(2, evaluate_on_ranks, Request(model, texts=[str(text)], batch_tokens=1))
    assert all("line 13" in each for each in failures)
