import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from data_server import FaultyServer
from local_tasks import write_task
from model_hub import start_hub
from models import GOLDEN
from runs import rows, write_shards
from stored_models import TEXT, command, small_tokenizer, text_model

from ncp.data.remote import retry
from ncp.data.shards.corpus import Corpus
from ncp.errors import InputError
from ncp.launch.recipe import load_recipe
from ncp.model import export_model
from ncp.train.loop import train

ONLINE = """
from stored_models import command
from ncp.errors import InputError

print(command("fetch", "tiny", "train.init_from=lab/ncp@step7", "data.tokenizer=lab/words", "--model", "lab/ncp"))
for name in "lab/gemma", "lab/ncp@step8", "lab/none":
    try:
        command("fetch", "--model", name)
    except InputError as error:
        print(error)
"""
OFFLINE = """
import sys, torch
import ncp.model.hf
from transformers import AutoModelForCausalLM
from ncp.data.tokenize.tokenizer_files import load_tokenizer
from ncp.model import TextModel, load_model

for name, branch in ("lab/ncp", "main"), ("lab/ncp@step7", "step7"):
    expected = load_model(f"{sys.argv[1]}/lab/ncp/{branch}").state_dict()
    torch.testing.assert_close(load_model(name).state_dict(), expected, atol=0, rtol=0)
    wrapped = AutoModelForCausalLM.from_pretrained("lab/ncp", revision=branch)
    torch.testing.assert_close(wrapped.network.state_dict(), expected, atol=0, rtol=0)
assert TextModel.load("lab/ncp").tokenizer == load_tokenizer("lab/words")
load_model("lab/never")
"""


@pytest.mark.slow
def test_hub_models_are_fetched_once_and_then_open_offline(tmp_path):
    root = tmp_path / "hub"
    (text_model(root / "lab/ncp/main") / "modeling.py").write_text("raise SystemExit")
    export_model(GOLDEN / "released" / "model", root / "lab/ncp/step7", shard_bytes=200_000)
    gemma = shutil.copytree(root / "lab/ncp/main", root / "lab/gemma/main")
    (gemma / "config.json").write_text('{"model_type": "gemma"}')
    (root / "lab/words/main").mkdir(parents=True)
    small_tokenizer().save(root / "lab/words/main")
    hub, environment = start_hub(root, tmp_path / "home")

    def python(script, **more):
        options = {"env": environment | {"PYTHONPATH": str(GOLDEN.parent / "support")} | more, "cwd": tmp_path}
        return subprocess.run([sys.executable, "-c", script, root], capture_output=True, text=True, **options)

    try:
        online = python(ONLINE)
    finally:
        hub.stop()
    assert online.returncode == 0, online.stderr
    for said in "tokenizer lab/words", "model_type = 'gemma'", "path lab/ncp@step8", "path lab/none":
        assert said in online.stdout
    assert not [name for name in hub.served if name.endswith(".py") or name.startswith("gemma/model-")]
    offline = python(OFFLINE, HF_HUB_OFFLINE="1")
    assert "no model at the path lab/never" in offline.stderr and "run `ncp fetch`" in offline.stderr


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.001)
    running = FaultyServer(tmp_path / "served")
    yield running
    running.stop()


def first_batch(recipe):
    corpus = Corpus(recipe.data, 0, recipe.model.vocab_size)
    return (
        corpus.identity(),
        corpus.held_out_identity(),
        corpus.read([corpus.window(n) for n in range(9)]).tokens.tolist(),
    )


@pytest.fixture
def mix(server):
    write_shards(server.root / "web"), write_shards(server.root / "val", seed=1)
    (server.root / "mix.txt").write_text("a,web/part-0.npy\na,web/part-0.npy\nb,web/part-1.npy\n")
    return [f"data.mix={server.url}/mix.txt", f"data.held_out.paths={server.url}/val/part-0.npy", "model.vocab_size=67"]


def test_a_copied_mix_gives_the_same_batches_without_its_server(server, mix, tmp_path):
    assert "NOT fetched (3 files" in command("fetch", "tiny", *mix)
    command("fetch", "tiny", *mix, "--data", tmp_path / "copy")
    expected = first_batch(load_recipe("tiny", mix))
    shutil.rmtree(server.root)
    assert first_batch(load_recipe(str(tmp_path / "copy" / "tiny.yaml"))) == expected


def test_a_copy_that_was_cut_off_goes_on(server, mix, tmp_path):
    command("fetch", "tiny", *mix, "--data", tmp_path / "copy")
    (shard,) = (tmp_path / "copy").glob("*/web/part-1.npy")
    whole = shard.read_bytes()
    shard.rename(shard.with_name(".part-1.npy.partial")).write_bytes(whole[:8001])
    server.bytes_sent = 0
    command("fetch", "tiny", *mix, "--data", tmp_path / "copy")
    assert shard.read_bytes() == whole and server.bytes_sent < 1500

    np.arange(1, 50, dtype="<u2").tofile(server.root / "web/part-1.npy")
    with pytest.raises(InputError, match="delete the copy"):
        command("fetch", "tiny", *mix, "--data", tmp_path / "copy")
    (tmp_path / "copy" / "tiny.yaml").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        command("fetch", "tiny", *mix, "--data", tmp_path / "copy")


def test_a_tokenized_folder_comes_with_its_manifest_and_tokenizer(server, tmp_path):
    (tmp_path / "text.jsonl").write_text("".join(f'{{"text": "{n} {TEXT.strip()}"}}\n' for n in range(200)))
    command("tokenize", tmp_path / "text.jsonl", "--out", server.root / "own", "--train-vocab", 280, "--held-out", 0.2)
    remote = [f"data.paths={server.url}/own", "model.vocab_size=null", "data.seq_len=16"]
    command("fetch", "tiny", *remote, "--data", tmp_path / "copy")
    expected = first_batch(load_recipe("tiny", remote))
    shutil.rmtree(server.root)
    assert first_batch(load_recipe(str(tmp_path / "copy" / "tiny.yaml"))) == expected


def test_a_tasks_data_is_loaded_into_its_cache(tmp_path):
    assert "task pick: 9 examples" in command("fetch", "--task", write_task(tmp_path, "pick"))
    assert list((tmp_path / "cache").rglob("*.arrow"))
    with pytest.raises(InputError, match="name a recipe"):
        command("fetch")


def test_an_adaptation_recipe_gets_its_pairs_general_text_and_tasks(server, tmp_path):
    model = text_model(tmp_path / "model")
    write_shards(server.root / "general")
    (server.root / "pairs.jsonl").write_text("".join(f'{{"prompt": "{n}", "response": " fox"}}\n' for n in range(40)))
    remote = [f"data.pairs.a.paths={server.url}/pairs.jsonl", f"adapt.general.paths={server.url}/general/part-0.npy"]
    local = [f"train.init_from={model}", f"adapt.tasks={write_task(tmp_path, 'pick')}", f"run.dir={tmp_path / 'run'}"]
    small = ["adapt.method=vq", "train.steps=2", "optim.warmup_steps=1", "data.seq_len=16", "adapt.general.windows=4"]
    assert "pick.yaml" in command("fetch", "tiny", *remote, *local, *small, "--data", tmp_path / "copy")
    shutil.rmtree(server.root)
    train(load_recipe(str(tmp_path / "copy" / "tiny.yaml")))
    logged = {key: value for row in rows(tmp_path / "run") for key, value in row.items()}
    assert logged["general/ntp"] > 0
    measured = json.loads(command("eval", tmp_path / "run", "--json"))["losses"]["held out"]
    assert measured["loss"] == pytest.approx(logged["val/ntp"])
