"""A model sees the same BOS and EOS, once each, everywhere. The references are transformers and lm-eval."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from stored_models import command, family_model
from tokenizer_families import EOS, documents, write_rows, write_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from ncp.analysis.eval.harness import Harness
from ncp.analysis.eval.worker_pool import WorkerPool
from ncp.data.config import DataConfig, HeldOutConfig, PairsConfig
from ncp.data.pairs.pairs import Pairs
from ncp.data.tokenize.tokenizer_files import load_tokenizer
from ncp.errors import InputError
from ncp.model import TextModel

BOS_ID, EOS_ID = 1, 5
CHAT = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
TALK = [{"role": "user", "content": "the lid is"}, {"role": "assistant", "content": "red"}]
PLAIN = ["model.encoder_layers=0", "model.concept_layers=0", "model.routes=none", "model.qk_norm=full"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "text.jsonl", documents(1, 40))


def write_base(kind="added"):
    """Write a Llama whose BOS is added by its tokenizer, only declared there, or named by the model's config alone."""
    model = family_model("base", "Llama", vocab_size=400, num_hidden_layers=1, bos_token_id=1, eos_token_id=5)
    roles = {"bos_token": None if kind == "in the config" else "<s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    write_tokenizer(Path("base"), "metaspace" if kind == "added" else "byte-level", chat_template=CHAT, **roles)
    return model, AutoTokenizer.from_pretrained("base")


def tokenize(tokenizer, out, *options):
    command("tokenize", "text.jsonl", "--tokenizer", tokenizer, "--held-out", 0, "--out", out, *options)
    return np.fromfile(f"{out}/part-000000.npy", "<u2").tolist()


def train_and_export(*keys):
    command("train", "tiny", "run.dir=run", "train.steps=1", "data.seq_len=16", "data.held_out.windows=0", *keys)
    command("export", "run", "--out", "export")
    return AutoTokenizer.from_pretrained("export")


def answers(backend, method, *arguments):
    return getattr(backend, method)([Instance(method, {}, each, 0) for each in arguments])


def harness_of(name):
    loaded = TextModel.load(name)
    return Harness(loaded, WorkerPool(loaded.model), "", 999, 0)


def pair_of(row, version=3, **options):
    source = PairsConfig([str(write_rows(Path("pairs.jsonl"), [row]))], **options)
    config = DataConfig(pairs={"own": source}, held_out=HeldOutConfig(windows=0))
    _, pair = Pairs(config, 0, None, load_tokenizer("base"), version).pair(0)
    return pair.ids.tolist(), pair.prompt_length


@pytest.mark.parametrize("start", [["train.init_from=base"], PLAIN], ids=["continued", "from scratch"])
def test_shards_hold_the_documents_as_the_export_reads_them(start):
    _, theirs = write_base()
    shards = tokenize("base", "shards")
    served = train_and_export("data.paths=shards", *start)
    for tokenizer in theirs, served:
        assert shards == [each for ids in tokenizer(documents(1, 40)).input_ids for each in (*ids, EOS_ID)]
    assert TextModel.load("run").encode("the lid") == theirs("the lid").input_ids and shards[0] == BOS_ID
    assert served.apply_chat_template(TALK) == theirs.apply_chat_template(TALK)
    assert tokenize("shards", "again") == shards


def test_shards_that_begin_documents_in_another_way_are_refused():
    write_base()
    assert tokenize("base", "bare", "--no-bos") == [each for each in tokenize("base", "full") if each != BOS_ID]
    with pytest.raises(InputError, match=r"expects a BOS \(id 1\).*have no BOS.*--tokenizer .*base.* --bos"):
        train_and_export("train.init_from=base", "data.paths=bare")
    with pytest.raises(InputError, match="expects a BOS"):
        command("eval", "base", "--shards", "bare")
    with pytest.raises(InputError, match=r"begin with no BOS, and those of .*full with a BOS"):
        command("data", "tiny", "data.paths=[bare,full]")
    write_tokenizer(Path("alone"), "metaspace")
    assert BOS_ID not in tokenize("alone", "default") and tokenize("alone", "asked", "--bos")[0] == BOS_ID


@pytest.mark.parametrize("has_bos", [False, True])
@pytest.mark.parametrize("start", [["train.init_from=base"], [*PLAIN, "data.tokenizer=base"]], ids=["continued", "new"])
def test_a_model_takes_its_bos_from_shards_made_elsewhere(start, has_bos):
    write_base()
    np.array(tokenize("base", "shards", "--bos" if has_bos else "--no-bos"), "<u2").tofile("elsewhere.bin")
    assert (train_and_export("data.paths=elsewhere.bin", *start)("the").input_ids[0] == BOS_ID) == has_bos


@pytest.mark.parametrize("kind", ["added", "declared", "in the config"])
def test_benchmarks_start_a_text_as_lm_eval_does(kind):
    model, tokenizer = write_base(kind)
    command("export", "base", "--out", "export")
    exported = AutoModelForCausalLM.from_pretrained("export")
    assert exported.generation_config.bos_token_id == exported.config.bos_token_id == BOS_ID
    ours, theirs = harness_of("base"), HFLM(model, tokenizer=tokenizer)
    chat = tokenizer.apply_chat_template(TALK[:1], tokenize=False)
    requests = [(chat.rstrip(), " red"), ("the lid", " is red"), ("", "the lid"), ("", "<s>the lid")]
    expected = [score for score, _ in answers(theirs, "loglikelihood", *requests)]
    for backend in ours, HFLM(exported, tokenizer=AutoTokenizer.from_pretrained("export")):
        assert [score for score, _ in answers(backend, "loglikelihood", *requests)] == pytest.approx(expected, abs=1e-3)
    assert ours.loaded.encode(chat) == tokenizer.apply_chat_template(TALK[:1], return_dict=True)["input_ids"]

    # For whole texts, lm-eval would put its own BOS before the one that the tokenizer adds.
    (expected,) = answers(HFLM(model, tokenizer=tokenizer, add_bos_token=False), "loglikelihood_rolling", ("the lid",))
    assert answers(ours, "loglikelihood_rolling", ("the lid",)) == pytest.approx([expected], abs=1e-3)
    write_rows(Path("one.jsonl"), ["the lid"])
    (result,) = json.loads(command("eval", "base", "--text", "one.jsonl", "--json"))["losses"].values()
    assert result["loss"] * result["tokens"] == pytest.approx(-expected, abs=1e-3)


def test_a_model_that_never_saw_a_bos_is_not_scored_from_one():
    _, theirs = write_base("declared")
    assert BOS_ID not in tokenize("base", "shards")
    served = train_and_export("data.paths=shards", *PLAIN)
    lm_eval = HFLM(AutoModelForCausalLM.from_pretrained("export"), tokenizer=served)
    assert TextModel.load("run").encode("") == TextModel.load("export").encode("") == [lm_eval.prefix_token_id]
    assert lm_eval.prefix_token_id == EOS_ID
    assert served.apply_chat_template(TALK) == theirs.apply_chat_template(TALK)


def test_a_written_answer_leaves_out_special_tokens_as_in_lm_eval():
    model, tokenizer = write_base("declared")
    ours = harness_of("base")
    for head in model.lm_head, ours.loaded.model.head:
        head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(4), 99))
    request = "the lid", {"until": ["."], "max_gen_toks": 3}
    expected = answers(HFLM(model, tokenizer=tokenizer), "generate_until", request)
    assert answers(ours, "generate_until", request) == expected == [""]


def test_a_pair_has_the_ids_that_the_chat_template_gives():
    _, tokenizer = write_base()
    expected = tokenizer.apply_chat_template(TALK, return_dict=True)["input_ids"]
    prompt = tokenizer.apply_chat_template(TALK[:1], tokenize=False) + "<|im_start|>assistant\n"
    prompt_length = len(tokenizer(prompt, add_special_tokens=False).input_ids)
    templates = {"prompt": prompt.replace("the lid is", "{q}"), "response": "{a}<|im_end|>\n"}
    assert pair_of({"q": "the lid is", "a": "red"}, **templates) == (expected, prompt_length)
    assert pair_of({"q": "the lid is", "a": "red"}, 2, **templates)[0] == [BOS_ID, *expected, EOS_ID]

    row = {"prompt": prompt, "response": "red<|im_end|>\n"}
    with pytest.raises(InputError, match=r"pairs\.jsonl, line 1: .*<s>.*data\.pairs\.own\.special_tokens=tokens"):
        pair_of(row)
    assert pair_of(row, special_tokens="tokens") == (expected, prompt_length)
    as_text, _ = pair_of(row, special_tokens="text")
    assert [each for each in as_text if each <= EOS_ID] == [BOS_ID, EOS_ID] and as_text == pair_of(row, 2)[0]
    with pytest.raises(InputError, match="special_tokens must be tokens, text or null"):
        pair_of(row, special_tokens="yes")


def test_a_response_without_a_prompt_follows_one_bos():
    _, tokenizer = write_base("declared")
    expected = [BOS_ID, *tokenizer("red").input_ids, EOS_ID], 1
    for response in "{response}", "<s>{response}":
        assert pair_of({"prompt": "", "response": "red"}, response=response) == expected
    assert pair_of({"prompt": "", "response": "red"}, 2)[0][0] == EOS_ID


def test_a_normalised_eos_keeps_its_name_and_id():
    stored = json.loads(write_tokenizer(Path("base"), "sentencepiece").to_str())
    for token in stored["added_tokens"]:
        token["normalized"] = True
    Path("base/tokenizer.json").write_text(json.dumps(stored))
    tokenize("base", "shards", "--eos", "</s>")
    served = AutoTokenizer.from_pretrained("shards")
    assert (served.eos_token, served.eos_token_id, len(served)) == ("</s>", 2, len(stored["model"]["vocab"]))
    with pytest.raises(InputError, match=r"normalises <\|im_end\|>"):
        pair_of({"prompt": "the lid", "response": " red"}, response="{response}" + EOS)
    Path("base/tokenizer_config.json").unlink()
    Path("base/config.json").write_text('{"eos_token_id": 2}')
    assert load_tokenizer("base").roles["eos_token"] == "</s>"


@pytest.mark.parametrize("model", ["runs/base", "exports/base"])
def test_a_stored_model_that_declares_a_bos_which_it_never_saw_still_starts_from_eos(model):
    loaded = TextModel.load(Path(__file__).parent / "stored/0.2.0" / model)
    assert loaded.encode("") == [loaded.tokenizer.eos_id]
