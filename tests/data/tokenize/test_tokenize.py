import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from data_shards import as_sorted_rows, corpus_of, cut, documents_in, first_windows, shard_bytes
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from ncp.data.tokenize import encoding, tokenizing
from ncp.data.tokenize.tokenizer_files import is_hub_name, load_tokenizer
from ncp.data.tokenize.writer import ShardWriter, claim
from ncp.errors import InputError


def write_lines(path, texts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def inputs(tmp_path, texts):
    for number in range(3):
        write_lines(tmp_path / f"in/{number}.jsonl", texts[100 * number :][:100])
    return tmp_path / "in"


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS_A_CORE", 1)
    monkeypatch.setattr(tokenizing, "COMMIT_SECONDS", 0)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def everything_in(folder):
    return {**shard_bytes(folder), **{path.name: path.read_bytes() for path in folder.glob("*.json")}}


def test_shards_are_the_librarys_ids_with_eos_after_each_document(inputs, run_tokenize, tokenizer_file, texts):
    out = run_tokenize(inputs, "--shard-tokens", 5000)
    library = Tokenizer.from_file(str(tokenizer_file))
    expected = [token for text in texts for token in [*library.encode(text).ids, 0]]
    assert b"".join(shard_bytes(out).values()) == np.array(expected, "<u2").tobytes()
    assert len(shard_bytes(out)) > 3 and documents_in(out) == texts


def test_a_trained_tokenizer_is_reproducible_and_training_needs_no_settings(inputs, run_tokenize):
    first, second = (run_tokenize(inputs, "--train-vocab", 400, tokenizer=None, out=out) for out in "ab")
    assert everything_in(first) == everything_in(second)
    corpus = corpus_of(first, vocab=None)
    assert (corpus.vocab_size, corpus.tokenizer) == (400, str(first / "tokenizer.json"))
    assert load_tokenizer(corpus.tokenizer).backend.id_to_token(corpus.eos_id) == "<|endoftext|>"


def test_a_bad_record_stops_the_training_of_a_tokenizer(inputs, run_tokenize):
    write_lines(inputs / "1.jsonl", ["fine", None])
    with pytest.raises(InputError, match=r"1\.jsonl, line 2"):
        run_tokenize(inputs, "--train-vocab", 300, tokenizer=None)


def test_shards_without_a_manifest_take_the_tokenizer_that_the_recipe_names(inputs, run_tokenize):
    out = run_tokenize(inputs)
    (out / "manifest.json").unlink()
    corpus = corpus_of(out, vocab=None, tokenizer=str(out))
    assert (corpus.vocab_size, corpus.eos_id, corpus.tokenizer) == (500, 0, str(out / "tokenizer.json"))


def test_olmo_core_reads_the_same_windows_with_dolmas_largest_ids(tmp_path, run_tokenize):
    olmo = pytest.importorskip("olmo_core.data")
    words = {f"w{number}": number for number in range(100_278) if number != 100_257}
    tokenizer = Tokenizer(models.WordLevel({**words, "<|endoftext|>": 100_257}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "words.json"))
    source = write_lines(tmp_path / "a.jsonl", [f"w{number} w65536 w100277" for number in range(300, 400)])
    out = run_tokenize(source, "--shard-tokens", 150, "--eos", "<|endoftext|>", tokenizer=tmp_path / "words.json")
    config = olmo.NumpyFSLDatasetConfig.glob(
        f"{out}/*.npy",
        sequence_length=8,
        tokenizer=olmo.TokenizerConfig.dolma2(),
        work_dir=str(tmp_path / "work"),
    )
    theirs = config.build()
    windows = [theirs[index]["input_ids"].tolist() for index in range(len(theirs))]
    assert windows[0] == [300, 65_536, 100_277, 100_257, 301, 65_536, 100_277, 100_257]
    assert as_sorted_rows(first_windows(corpus_of(out, vocab=None), len(windows))) == as_sorted_rows(windows)


def test_the_text_of_a_special_token_stays_text(tmp_path, run_tokenize):
    texts = ["before <|endoftext|> after", "<|endoftext|>"]
    assert documents_in(run_tokenize(write_lines(tmp_path / "a.jsonl", texts))) == texts


def test_a_tokenizers_own_extras_stay_out_of_the_shards(tmp_path, run_tokenize):
    """A Unigram model has EOS as an ordinary piece; this one also truncates, pads and adds a token."""
    pieces = ["<unk>", "</s>", "a", "<", "/", "s", ">"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=20)
    tokenizer.save(str(tmp_path / "unigram.json"))
    out = run_tokenize(write_lines(tmp_path / "a.jsonl", ["a</s>a"]), tokenizer=tmp_path / "unigram.json")
    assert np.fromfile(out / "part-000000.npy", "uint16").tolist() == [2, 3, 4, 5, 6, 2, 1]


def test_eos_comes_from_the_config_or_the_option(tmp_path, inputs, run_tokenize, tokenizer_file):
    folder = shutil.copytree(tokenizer_file.parent, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "þ"}}))
    tokenizer = load_tokenizer(str(folder)).backend
    assert load_tokenizer(str(folder)).eos_id == tokenizer.token_to_id("þ")
    out = run_tokenize(inputs, "--eos", "ÿ")
    assert corpus_of(out).eos_id == load_tokenizer(str(out)).eos_id == tokenizer.token_to_id("ÿ")


def test_only_what_cannot_be_a_path_goes_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shards").mkdir()
    assert all(map(is_hub_name, ["gpt2", "allenai/dolma2-tokenizer", "allenai/dolma2-tokenizer@v1"]))
    assert not any(map(is_hub_name, ["shards", "shards/typo", "tok.json", "./x", "/x/y", "~/x", "a/b/c"]))


@pytest.mark.parametrize("pattern", ["", "*.npy", "**/*.npy"])
def test_held_out_documents_and_their_copies_are_never_trained_on(inputs, run_tokenize, texts, pattern):
    write_lines(inputs / "copies.jsonl", texts[::-1])
    out = run_tokenize(inputs, held_out=0.1)
    training, held_out = documents_in(out), documents_in(out, held_out=True)
    assert sorted(training + held_out) == sorted(2 * texts)
    assert 30 <= len(held_out) <= 90 and not set(training) & set(held_out)

    corpus = corpus_of(out / pattern, seq_len=64, held_out=10_000)
    trained, measured = (cut(np.fromfile(each / "part-000000.npy", "uint16"), 64) for each in (out, out / "held-out"))
    assert np.array_equal(corpus.held_out(0, 1).tokens, measured)
    assert as_sorted_rows(first_windows(corpus, 2 * len(trained))) == as_sorted_rows([*trained, *trained])


def test_a_corpus_of_one_document_trains_and_still_has_held_out_windows(tmp_path, run_tokenize, texts):
    (tmp_path / "book.txt").write_text("\n".join(texts[:10]))
    out = run_tokenize(tmp_path / "book.txt", held_out=0.999)
    assert len(documents_in(out)) == 1
    assert len(corpus_of(out, held_out=4).held_out(0, 1).tokens) == 4


def test_the_cap_is_exact_and_what_lies_past_it_does_not_matter(inputs, run_tokenize):
    whole = b"".join(shard_bytes(run_tokenize(inputs, out="whole")).values())
    (inputs / "2.jsonl").write_text("not JSON")
    for _ in range(2):
        capped = run_tokenize(inputs, "--max-tokens", "1e3")
        assert shard_bytes(capped) == {"part-000000.npy": whole[:1998] + b"\0\0"}


def interrupt_after(monkeypatch, appends):
    """Ctrl-C just after a document has been written, and before the manifest knows of it."""
    append, count = ShardWriter.append, iter(range(1, 10**6))

    def append_then_stop(*arguments):
        append(*arguments)
        if next(count) % appends == 0:
            raise Interrupted

    monkeypatch.setattr(ShardWriter, "append", append_then_stop)


class Interrupted(BaseException):
    pass


@pytest.mark.parametrize("options", [[], ["--max-tokens", 20_000]])
@pytest.mark.parametrize("appends", [19, 101])
def test_interrupted_runs_end_with_the_same_bytes(inputs, run_tokenize, monkeypatch, request, appends, options):
    arguments = [inputs, "--shard-tokens", 300, *options]
    whole = run_tokenize(*arguments, held_out=0.2, out="whole")
    request.getfixturevalue("small_batches")
    interrupt_after(monkeypatch, appends)
    out, interruptions = None, 0
    while out is None:
        try:
            out = run_tokenize(*arguments, held_out=0.2)
        except Interrupted:
            interruptions += 1
            assert interruptions <= 300 // (appends - 1), "finished work was done again"
            with pytest.raises(InputError, match="unfinished"):
                corpus_of(whole.parent / "out")
    assert interruptions and everything_in(out) == everything_in(whole)


def test_a_killed_run_ends_with_the_same_bytes(inputs, run_tokenize, tmp_path):
    script = """
import os, signal, typer
from ncp.data.tokenize import encoding, tokenizing, writer
from ncp.launch.commands.tokenize import tokenize
encoding.BATCH_CHARACTERS_A_CORE, tokenizing.COMMIT_SECONDS = 20, 0
replace, saves = os.replace, iter(range(10**6))
os.replace = lambda *paths: replace(*paths) if next(saves) < 40 else os.kill(os.getpid(), signal.SIGKILL)
typer.run(tokenize)
"""
    arguments = [str(inputs), "--train-vocab", "300", "--shard-tokens", "3000"]
    command = [sys.executable, "-c", script, *arguments, "--out", tmp_path / "out", "--held-out", "0.1"]
    assert subprocess.run(command, timeout=60).returncode == -signal.SIGKILL
    resumed, whole = (run_tokenize(*arguments, tokenizer=None, held_out=0.1, out=out) for out in ("out", "whole"))
    assert everything_in(resumed) == everything_in(whole)


def test_a_bad_record_can_be_mended_but_text_already_read_cannot_change(inputs, run_tokenize, texts, small_batches):
    middle = texts[100:200]
    write_lines(inputs / "1.jsonl", [*middle[:50], None, *middle[51:]])
    with pytest.raises(InputError, match=r"1\.jsonl, line 51"):
        run_tokenize(inputs)
    write_lines(inputs / "1.jsonl", ["another first document", *middle[1:]])
    with pytest.raises(InputError, match=r"1\.jsonl has changed in the part already tokenized"):
        run_tokenize(inputs)
    write_lines(inputs / "1.jsonl", middle)
    assert documents_in(run_tokenize(inputs)) == texts


def test_a_finished_folder_is_never_overwritten(inputs, run_tokenize):
    out = run_tokenize(inputs)
    before = everything_in(out)
    run_tokenize(inputs)
    with pytest.raises(InputError, match=r"made with --held-out 0\.0, not 0\.5"):
        run_tokenize(inputs, held_out=0.5)
    for name in ("3.jsonl", "0.jsonl"):
        write_lines(inputs / name, ["new"])
        with pytest.raises(InputError, match="made from other inputs"):
            run_tokenize(inputs)
    assert everything_in(out) == before
    (out / "part-000000.npy").write_bytes(b"")
    with pytest.raises(InputError, match="missing or cut short"):
        run_tokenize(inputs)


def test_other_peoples_folders_are_left_alone(inputs, run_tokenize, tmp_path):
    (inputs / "manifest.json").write_text("{}")
    with pytest.raises(InputError, match="already holds other files"):
        run_tokenize(inputs / "0.jsonl", "--shard-tokens", 9, out=".")
    with pytest.raises(InputError, match="cannot write to"):
        run_tokenize(inputs, out="in/manifest.json")
    with claim(tmp_path / "out"), pytest.raises(InputError, match="another `ncp tokenize`"):
        run_tokenize(inputs)
    assert (inputs / "manifest.json").read_text() == "{}" and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "either --tokenizer"),
        (["--train-vocab", 300, "--tokenizer", "x.json"], "either --tokenizer"),
        (["--train-vocab", 256], "--train-vocab must be from 257"),
        (["--train-vocab", 300, "--max-tokens", 0], "must be at least 1"),
        (["--train-vocab", 300, "--max-tokens", "nan"], "--max-tokens must be a number"),
        (["--train-vocab", 300, "--eos", "<end>"], "no token '<end>'"),
        (["--tokenizer", "x.json"], "x.json does not exist"),
        (["--tokenizer", __file__], "not a tokenizer"),
    ],
)
def test_bad_options_are_named_and_leave_nothing_behind(inputs, run_tokenize, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_tokenize(inputs, *options, tokenizer=None)
    assert not (tmp_path / "out").exists()


def test_training_holds_shards_to_their_manifest(inputs, run_tokenize, tokenizer_file):
    out = run_tokenize(inputs, "--shard-tokens", 9000)
    other = run_tokenize(inputs / "0.jsonl", "--train-vocab", 500, tokenizer=None, out="other")
    assert corpus_of(out, vocab=512, dtype="uint16", tokenizer=str(tokenizer_file)).vocab_size == 512

    def refused(message, *paths, **settings):
        with pytest.raises(InputError, match=message):
            corpus_of(out, *paths, **settings)

    refused("come from different tokenizers", other)
    refused("data.tokenizer is .*other, but .*out comes from a different", tokenizer=str(other))
    refused("model.vocab_size is 499, but .* has 500 ids", vocab=499)
    refused("data.dtype is uint32, but .*part-000000.npy holds uint16", dtype="uint32")
    (out / "part-000001.npy").write_bytes(b"\1\0" * 100)
    refused("part-000001.npy has 100 tokens, but its manifest lists")
    (out / "part-000001.npy").unlink()
    refused("part-000001.npy does not exist")
    (out / "tokenizer.json").unlink()
    refused("tokenizer.json does not exist")
    manifest = (out / "manifest.json").read_text()
    (out / "manifest.json").write_text(manifest.replace('"version": 3', '"version": 4'))
    refused("format version 4, newer than 3")
    for damaged in (manifest[:100], "", manifest.replace("uint16", "text")):
        (out / "manifest.json").write_text(damaged)
        refused("manifest.json is damaged")
