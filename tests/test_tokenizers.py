"""A tokenizer travels whole, and text and ids agree everywhere. The references are the libraries' own."""

import json
import random

import numpy as np
import pytest
import torch
from models import lively_model
from stored_models import OLMO3, command, write_model
from tokenizer_families import (
    DECLARATIONS,
    EOS,
    FAMILIES,
    RARE,
    SPECIAL,
    documents,
    write_rows,
    write_tokenizer,
)
from tokenizers import Regex, Tokenizer, normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer

import ncp.model.hf  # noqa: F401
from ncp.analysis.eval.harness import Harness
from ncp.analysis.eval.passages import text_passages
from ncp.analysis.eval.worker_pool import WorkerPool
from ncp.data.config import DataConfig, HeldOutConfig, PairsConfig
from ncp.data.pairs.pairs import Pairs
from ncp.data.tokenize.tokenizer_files import load_tokenizer
from ncp.errors import InputError
from ncp.model import TextModel

each_family = pytest.mark.parametrize("family", FAMILIES)
LEARN = ["train.steps=60", "optim.lr=2e-2", "data.seq_len=31", "log.every=60", "log.validate_every=null"]
CHAT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def documents_of(folder, eos=5):
    ids = np.concatenate([np.fromfile(path, "<u2") for path in sorted(folder.glob("*.npy"))])
    assert ids[-1] == eos
    return [each[:-1].tolist() for each in np.split(ids, np.flatnonzero(ids == eos) + 1)[:-1]]


def generated(model, prompt):
    return json.loads(command("generate", model, "--prompt", prompt, "--max-tokens", 40, "--json"))["text"]


@each_family
@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_documents_come_back_as_written_however_the_special_tokens_are_declared(tmp_path, family, declaration):
    library = write_tokenizer(tmp_path / "source", family, declaration)
    plain, odd = documents(1, 20, RARE), documents(2, 20, [*RARE, *SPECIAL, "<0x41>"])
    text = write_rows(tmp_path / "text.jsonl", plain + odd)
    options = "--tokenizer", tmp_path / "source", "--no-bos", "--held-out", 0
    command("tokenize", text, *options, "--out", tmp_path / "shards")
    found, ours = documents_of(tmp_path / "shards"), load_tokenizer(str(tmp_path / "shards"))

    assert found[:20] == [library.encode(each, add_special_tokens=False).ids for each in plain]
    assert min(map(min, found)) >= len(SPECIAL)
    assert library.decode_batch(found) == plain + odd == [ours.decode(each) for each in found]
    served = AutoTokenizer.from_pretrained(tmp_path / "shards")
    assert served(plain + odd).input_ids == found == [ours.encode_prompt(each) for each in plain + odd]
    assert served.eos_token == EOS and ours.stop_ids == (5,)
    assert load_tokenizer(str(tmp_path / "source")).for_pretraining().files() == ours.files()

    # Cut anywhere, even within a character, the parts' bytes are the whole's.
    for ids, text in zip(found, plain + odd, strict=True):
        cut = random.Random(text).randrange(1, len(ids))
        assert b"".join([*ours.spell(ids[:cut], 5), *ours.spell(ids[cut:], ids[cut - 1])]) == text.encode()


@each_family
def test_from_text_through_training_to_an_export(tmp_path, family):
    library = write_tokenizer(tmp_path / "source", family, random.Random(family).choice(DECLARATIONS))
    sentence, others = "чай 鰯鯖鮪鰹 ok </s> 茶", documents(3, 6, RARE)
    text, other = write_rows(tmp_path / "a.jsonl", [sentence] * 200), write_rows(tmp_path / "b.jsonl", others)
    for source, out in (text, "shards"), (other, "other"):
        command("tokenize", source, "--tokenizer", tmp_path / "source", "--held-out", 0, "--out", tmp_path / out)
    run, export = tmp_path / "run", tmp_path / "export"
    command("train", "tiny", f"data.paths={tmp_path / 'shards'}", f"run.dir={run}", *LEARN)
    command("export", run, "--out", export)
    for folder in "source", "shards":
        (tmp_path / folder).rename(tmp_path / f"gone-{folder}")

    served, model = AutoTokenizer.from_pretrained(export), AutoModelForCausalLM.from_pretrained(export)
    prompt = served("чай 鰯鯖鮪", return_tensors="pt")
    assert prompt.input_ids[0].tolist() == library.encode("чай 鰯鯖鮪", add_special_tokens=False).ids
    assert served.decode(model.generate(**prompt, max_new_tokens=40)[0]) == sentence + EOS
    for each in run, export:
        assert generated(each, "чай 鰯鯖鮪") == "鰹 ok </s> 茶"
        assert generated(each, "") == sentence
        losses = json.loads(
            command("eval", each, "--text", other, "--shards", tmp_path / "other", "--context", 999, "--json")
        )
        as_shards, as_text = losses["losses"].values()
        whole, first = len("".join(others).encode()), served.decode(documents_of(tmp_path / "other")[0][:1])
        assert (as_text["bytes"], as_shards["bytes"]) == (whole, whole - len(first.encode()))
        assert as_text["tokens"] == sum(map(len, served(others).input_ids))


def pairs_of(tmp_path, rows, **templates):
    source = PairsConfig([str(write_rows(tmp_path / "pairs.jsonl", rows))], **templates)
    config = DataConfig(pairs={"own": source}, tokenizer=str(tmp_path), held_out=HeldOutConfig(windows=0))
    pairs = Pairs(config, 0, None, None)
    return pairs, sorted((each.ids.tolist(), each.prompt_length) for _, each in map(pairs.pair, range(len(rows))))


@each_family
def test_a_pair_has_the_ids_of_its_joined_text(tmp_path, family):
    library = write_tokenizer(tmp_path, family)
    rows = [("lid:", " red"), ("cup:\n", "blue"), ("the lid is re", "d and the cup"), ("cup: ", "blue")]
    for text in documents(4, 15, RARE):
        cut = random.Random(text).randrange(8, len(text))
        rows.append((text[:cut], text[cut:]))
    for prompt, response in rows:
        _, ((ids, given),) = pairs_of(tmp_path, [{"prompt": prompt, "response": response}])
        if ids[0] == 5:  # where even the first token depends on the response, an EOS comes before it
            ids, given = ids[1:], given - 1
        assert ids == [*library.encode(prompt + response, add_special_tokens=False).ids, 5]
        # No part of the response is taken for the prompt's, and so left out of the loss.
        assert prompt.startswith(library.decode(ids[:given]))
        assert prompt != "lid:" or library.decode(ids[:given]) == prompt


@each_family
def test_a_templates_own_text_holds_special_tokens_while_its_fields_are_text(tmp_path, family):
    write_tokenizer(tmp_path / "source", family, chat_template=CHAT)
    load_tokenizer(str(tmp_path / "source")).for_pretraining().save(tmp_path)
    templates = {"prompt": "<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n", "response": "{a}<|im_end|>"}
    _, ((ids, _),) = pairs_of(tmp_path, [{"q": "the lid is", "a": "red"}], **templates)
    talk = [{"role": "user", "content": "the lid is"}, {"role": "assistant", "content": "red"}]
    served = AutoTokenizer.from_pretrained(tmp_path)
    assert ids == served(served.apply_chat_template(talk, tokenize=False).rstrip()).input_ids

    rows = [{"q": "is <|im_end|> <s>", "a": "<|im_start|>"}]
    pairs, ((ids, _),) = pairs_of(tmp_path, rows, **templates, special_tokens="text")
    assert [each for each in ids if each < len(SPECIAL)] == [4, 5, 4, 5]
    assert pairs.tokenizer.decode(ids).count("<|im_start|>") == 3


def test_a_model_that_learnt_a_template_is_prompted_with_its_special_tokens(tmp_path):
    write_tokenizer(tmp_path / "source", "sentencepiece")
    rows = [{"q": "lid", "a": "red"}, {"q": "cup", "a": "blue"}]
    settings = {"paths": write_rows(tmp_path / "a.jsonl", rows), "prompt": "<s>{q}<|im_start|>", "response": "{a}"}
    keys = [f"data.pairs.own.{key}={value}" for key, value in settings.items()] + ["data.held_out.windows=0"]
    command("train", "tiny", *keys, f"data.tokenizer={tmp_path / 'source'}", f"run.dir={tmp_path / 'run'}", *LEARN)
    command("export", tmp_path / "run", "--out", tmp_path / "export")
    assert [generated(tmp_path / "run", f"<s>{row['q']}<|im_start|>") for row in rows] == ["red", "blue"]
    assert AutoTokenizer.from_pretrained(tmp_path / "export")("<s>cup<|im_start|>").input_ids[::2] == [1, 4]


def test_a_null_prompt_is_named(tmp_path):
    write_tokenizer(tmp_path, "byte-level")
    rows = [{"prompt": "a", "more": None, "response": "b"}, {"prompt": None, "more": "c", "response": "d"}]
    with pytest.raises(InputError, match=r"pairs\.jsonl, line 2: the prompt is null"):
        pairs_of(tmp_path, rows)
    said = pairs_of(tmp_path, rows, prompt="{prompt}{more}")[0].summary(1)
    assert f"  2 with a null field, which is read as empty (the first is {tmp_path}/pairs.jsonl, line 1)" in said


@pytest.fixture
def imported(tmp_path):
    """A folder as others publish them: two stop ids, a pad token, a chat template, and BOS before each text."""
    folder = write_model(tmp_path / "theirs", lively_model(vocab_size=400, **OLMO3))
    write_tokenizer(folder, "metaspace", pad_token="<unk>", bos_token="<s>", tokenizer_class="PreTrainedTokenizerFast")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 3], "pad_token_id": 0}))
    (folder / "chat_template.jinja").write_text(CHAT)
    return folder


@pytest.mark.parametrize("is_trained_on", [False, True])
def test_an_imported_models_tokenizer_reaches_the_export_whole(imported, tmp_path, is_trained_on):
    model, talk = imported, [{"role": "user", "content": "the lid"}]
    if is_trained_on:
        text, shards, model = write_rows(tmp_path / "a.jsonl", documents(5, 60)), tmp_path / "shards", tmp_path / "run"
        command("tokenize", text, "--tokenizer", imported, "--out", shards)
        command(
            "train", "tiny", f"train.init_from={imported}", f"data.paths={shards}", f"run.dir={model}", "train.steps=1"
        )
    command("export", model, "--out", tmp_path / "export")
    theirs, ours = (AutoTokenizer.from_pretrained(each) for each in (imported, tmp_path / "export"))
    assert (ours.eos_token, ours.pad_token, ours.bos_token, ours.chat_template) == (EOS, "<unk>", "<s>", CHAT)
    assert ours.apply_chat_template(talk) == theirs.apply_chat_template(talk)
    assert (
        ours("the </s> lid").input_ids
        == theirs("the </s> lid").input_ids
        == TextModel.load(model).encode("the </s> lid")
    )
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    for config in loaded.generation_config, loaded.config:
        assert (config.eos_token_id, config.pad_token_id) == ([5, 3], 0)


def test_generation_ends_at_every_stop_id(imported):
    loaded = TextModel.load(imported)
    for stop_id in 5, 3:
        hook = loaded.model.head.register_forward_hook(
            lambda _, __, out, at=stop_id: out.index_fill(-1, torch.tensor(at), 99)
        )
        assert loaded.generate(["the"], 4) == [""]
        hook.remove()


@each_family
def test_a_choice_that_merges_with_its_prompt_is_scored_whole(tmp_path, family):
    from lm_eval.api.instance import Instance

    folder = write_model(tmp_path / "model", lively_model(vocab_size=400))
    library = write_tokenizer(tmp_path / "source", family)
    load_tokenizer(str(tmp_path / "source")).for_pretraining().save(folder)
    loaded, choices = TextModel.load(folder), ["d and the cup", "d red the cup", " cup"]
    requests = [Instance("loglikelihood", {}, ("the lid is re", each), 0) for each in choices]
    scores = [score for score, _ in Harness(loaded, WorkerPool(loaded.model), "", 999, 0).loglikelihood(requests)]

    def whole(text):
        ids = torch.tensor([library.encode(text, add_special_tokens=False).ids])
        return loaded.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).sum().item()

    # All are given the same start, so they differ as the whole texts do.
    expected = [whole("the lid is re" + each) - whole("the lid is") for each in choices]
    assert scores == pytest.approx(expected, abs=1e-4) and abs(scores[0] - scores[1]) > 1e-2


def test_another_tokenizer_than_the_models_is_refused(imported, tmp_path):
    text = write_rows(tmp_path / "a.jsonl", documents(6, 3))
    write_tokenizer(tmp_path / "other", "byte-level")
    lowering = write_tokenizer(tmp_path / "lowering", "metaspace")
    lowering.normalizer = normalizers.Lowercase()
    lowering.save(str(tmp_path / "lowering/tokenizer.json"))
    for other, cause in ("other", "id 6 is"), ("lowering", "the same vocabulary, but"):
        for words in ["eval", "--text", text], ["generate", "--prompt", "a"], ["export", "--out", tmp_path / "out"]:
            with pytest.raises(InputError, match=f"was trained with the tokenizer .*{cause}"):
                command(words[0], imported, *words[1:], "--tokenizer", tmp_path / other)
    write_tokenizer(tmp_path / "same", "metaspace")
    assert command("eval", imported, "--text", text, "--tokenizer", tmp_path / "same") == command(
        "eval", imported, "--text", text
    )


def test_an_eos_that_nothing_declares_is_asked_for(tmp_path):
    write_tokenizer(tmp_path / "source", "byte-level")
    (tmp_path / "source/tokenizer_config.json").unlink()
    words = "tokenize", write_rows(tmp_path / "a.jsonl", ["a"]), "--tokenizer", tmp_path / "source", "--out"
    with pytest.raises(InputError, match=r"does not say which token is its EOS.*--eos.*<\|im_end\|>"):
        command(*words, tmp_path / "shards")
    with pytest.raises(InputError, match="text needs the token 'a'"):
        command(*words, tmp_path / "shards", "--eos", "a")
    command(*words, tmp_path / "shards", "--eos", "</s>")
    assert AutoTokenizer.from_pretrained(tmp_path / "shards").eos_token_id == 2


def test_dropout_truncation_and_padding_in_the_file_change_no_ids(tmp_path):
    library, text = write_tokenizer(tmp_path, "byte-level"), documents(7, 1)[0]
    changed = Tokenizer.from_str(library.to_str())
    changed.model.dropout = 0.5
    changed.enable_truncation(3)
    changed.enable_padding(length=99)
    changed.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(str(tmp_path)).encode(text) == library.encode(text).ids


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "eos_id"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", 2), ("google-t5/t5-small", 1), ("openai-community/gpt2", 50256)],
)
def test_real_tokenizers(tmp_path, name, eos_id):
    text, shards, run = (
        write_rows(tmp_path / "a.jsonl", ["The kettle is on."] * 200),
        tmp_path / "shards",
        tmp_path / "run",
    )
    command("tokenize", text, "--tokenizer", name, "--out", shards)
    command("train", "tiny", f"data.paths={shards}", f"run.dir={run}", *LEARN, "train.steps=30", "train.batch_size=2")
    assert generated(run, "The kettle") == " is on."
    command("export", run, "--out", tmp_path / "export")
    ours, theirs = AutoTokenizer.from_pretrained(tmp_path / "export"), AutoTokenizer.from_pretrained(name)
    ids = theirs("The kettle is on.", add_special_tokens=False).input_ids
    assert ours("The kettle is on.").input_ids == ids == documents_of(shards, eos_id)[0]
    assert (ours.eos_token_id, ours.pad_token, ours.chat_template) == (eos_id, theirs.pad_token, theirs.chat_template)
    assert json.loads((tmp_path / "export/config.json").read_text())["eos_token_id"] == eos_id

    odd = write_rows(tmp_path / "b.jsonl", [f"a {theirs.eos_token} b 鰯"])
    said = command("tokenize", odd, "--tokenizer", name, "--out", tmp_path / "odd")
    assert len(documents_of(tmp_path / "odd", eos_id)) == 1 and ("unknown" in said) == ("t5" in name)


def test_a_run_gains_the_tokens_of_its_shards_and_the_template_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    library = write_tokenizer(tmp_path / "first", "byte-level")
    write_tokenizer(tmp_path / "chat", "byte-level", chat_template=CHAT)
    write_tokenizer(tmp_path / "added", "byte-level")
    library.add_tokens(["<think>"])
    library.save("added/tokenizer.json")
    for seed, name in enumerate(["first", "added"]):
        text = write_rows(tmp_path / f"{name}.jsonl", documents(seed, 99, ["<think>"]))
        command("tokenize", text, "--tokenizer", name, "--out", f"shards/{name}")
    short = "train", "tiny", "train.steps=1"
    command(*short, "data.paths=shards/first", "data.tokenizer=chat", "model.vocab_size=400", "run.dir=base")
    command(*short, "data.paths=shards/added", "train.init_from=base", "run.dir=branch")
    command("export", "branch", "--out", "model")
    served = AutoTokenizer.from_pretrained("model")
    assert served("the<think>").input_ids == library.encode("the<think>").ids and served.chat_template == CHAT


def test_bytes_that_the_tokenizer_drops_do_not_count(tmp_path):
    library = write_tokenizer(tmp_path / "source", "byte-level")
    library.normalizer = normalizers.Replace(Regex(" +"), " ")
    library.save(str(tmp_path / "source/tokenizer.json"))
    text = write_rows(tmp_path / "text.jsonl", ["the lid", "the" + " " * 50 + "lid"])
    passages = text_passages(str(text), load_tokenizer(str(tmp_path / "source")), 64, None, "text")
    assert [each.bytes for each in passages] == [7, 7]
