"""Prompt and response pairs: reading, the held-out split, and the order."""

import gzip
import json
import pickle
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ncp.data.config import DataConfig, HeldOutConfig, PairsConfig
from ncp.data.pairs import reading
from ncp.data.pairs.pairs import Pairs
from ncp.errors import InputError

ROWS = [
    {"prompt": f"What is {n % 70} squared?", "response": f" It is {(n % 70) ** 2}" + "!" * (n // 70)}
    for n in range(100)
]


def write(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def pairs_of(tokenizer_file):
    def make(path, seed=0, windows=0, seq_len=48, **options):
        sources = {"own": PairsConfig([str(path)], **options)}
        config = DataConfig(pairs=sources, seq_len=seq_len, held_out=HeldOutConfig(windows=windows))
        return Pairs(config, seed, None, str(tokenizer_file))

    return make


def texts_of(pairs, batch):
    decode = pairs.tokenizer.backend.decode
    spans = zip(batch.tokens.tolist(), batch.responses.tolist(), strict=True)
    return [(decode(ids[:start], False), decode(ids[start:end], False)) for ids, (start, end) in spans]


def first(pairs, count, position=0, rank=0, world=1):
    return texts_of(pairs, next(pairs.batches(position, count, rank, world)))


def test_each_epoch_has_every_pair_once_in_an_order_of_the_seed_alone(pairs_of, tmp_path):
    pairs = pairs_of(write(tmp_path / "a.jsonl"))
    two = first(pairs, 200)
    assert (
        sorted(two[:100]) == sorted(two[100:]) == sorted((r["prompt"], r["response"] + "<|endoftext|>") for r in ROWS)
    )
    assert two[:100] != two[100:] and two != first(pairs_of(tmp_path / "a.jsonl", seed=1), 200)
    sent = pickle.loads(pickle.dumps(pairs))
    assert [row for rank in range(9) for row in first(sent, 7, 95, rank, 9)] == two[95:102]
    ends = next(pairs.batches(0, 200, 0, 1)).responses[:, 1]
    assert [pairs.tokens_by_source(n)["own"] for n in (30, 170, 4)] == [ends[:n].sum() for n in (30, 170, 4)]


def test_no_held_out_prompt_is_trained_on_whatever_the_seed_or_the_order_of_rows(pairs_of, tmp_path):
    pairs = pairs_of(write(tmp_path / "a.jsonl"), windows=50)
    held_out, trained = texts_of(pairs, pairs.held_out(0, 1)), first(pairs, 95)
    assert len(held_out) == 5 and len({*held_out, *trained}) == 100
    assert not {prompt for prompt, _ in held_out} & {prompt for prompt, _ in trained}
    other = pairs_of(write(tmp_path / "b.jsonl", ROWS[::-1]), seed=3, windows=50)
    assert sorted(texts_of(other, other.held_out(0, 1))) == sorted(held_out)

    named = pairs_of(tmp_path / "a.jsonl", windows=50, held_out=[str(write(tmp_path / "c.jsonl", ROWS[:3]))])
    assert len(named.held_out(0, 1).tokens) == 3
    assert "  6 not trained on, as the prompt is held out" in named.summary(1)


def test_every_way_of_saving_the_pairs_reads_the_same(pairs_of, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    clean = write(tmp_path / "a.jsonl").read_bytes()
    (tmp_path / "windows.JSONL").write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n").rstrip())
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(clean))
    (folder := tmp_path / "folder").mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "train.parquet")
    (folder / "README.md").write_text("Squares.")
    identity = pairs_of(tmp_path / "a.jsonl").identity()
    for path in tmp_path / "windows.JSONL", tmp_path / "a.jsonl.gz", folder, f"hf:{folder}":
        assert pairs_of(path).identity() == identity
    moved = [{"prompt": ROWS[0]["prompt"] + " It", "response": " is 0"}, *ROWS[1:]]
    assert pairs_of(write(tmp_path / "b.jsonl", moved)).identity() != identity


def test_templates_reach_inside_fields_and_leave_their_text_alone(pairs_of, tmp_path):
    rows = [{"q": "{q} <|endoftext|>", "a": {"values": [42, 7]}}]
    templates = {"prompt": "{{Q}}: {q}\nA:", "response": " {a.values.0}"}
    pairs = pairs_of(write(tmp_path / "a.jsonl", rows), **templates, special_tokens="text")
    assert first(pairs, 1) == [("{Q}: {q} <|endoftext|>\nA:", " 42<|endoftext|>")]
    assert pairs.pair(0)[1].ids.tolist().count(pairs.eos_id) == 1


def test_what_is_cut_or_left_out_is_counted(pairs_of, tmp_path):
    rows = [("", "a"), ("b", "zq" * 20), ("zq" * 20, "c"), ("d", None), ("e", " ")]
    pairs = pairs_of(write(tmp_path / "a.jsonl", [{"prompt": a, "response": b} for a, b in rows]), seq_len=9)
    assert sorted(first(pairs, 2)) == [("<|endoftext|>", "a<|endoftext|>"), ("b", "zq" * 4)]
    assert {line.partition(" (the first")[0] for line in pairs.summary(2)[1:-1]} == {
        "  1 cut at data.seq_len",
        "  1 left out, as the prompt fills data.seq_len",
        "  2 left out, as the response is empty",
    }


def test_sources_are_mixed_by_weight(tokenizer_file, tmp_path):
    files = {"a": write(tmp_path / "a.jsonl", ROWS[:60]), "b": write(tmp_path / "b.jsonl", ROWS[60:70])}
    sources = {name: PairsConfig([str(file)]) for name, file in files.items()}
    pairs = Pairs(DataConfig(pairs=sources, weights={"a": 1, "b": 3}), 0, None, str(tokenizer_file))
    assert Counter(next(pairs.batches(0, 40, 0, 1)).sources.tolist()) == {0: 10, 1: 30}
    assert pairs.held_out(0, 1).sources.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"question": "a", "answer": "b"}', {}, r"line 1: data.pairs.own.prompt needs \{prompt\}.*'question'"),
        ('{"prompt": "a", "response": "b"}\n{"prompt"', {}, "line 2: not one JSON object"),
        ('{"prompt": "a", "response": {"value": "b"}}', {}, r"name a part, as in \{response.value\}"),
        ('{"prompt": "\\ud800", "response": "b"}', {}, "line 1: not UTF-8"),
        ("", {}, r"gives no pairs: 1 file\(s\) without rows \(the first is .*a\.jsonl"),
        ('{"prompt": "a", "response": "b"}', {"windows": 4}, "too few distinct prompts"),
        ("", {"prompt": "question"}, "is the same for every row"),
        ("", {"prompt": "{question"}, "is not a template"),
        ("", {"prompt": "{question!r}"}, "other than a field's name"),
        ("", {"subset": "main"}, "need a data set"),
    ],
)
def test_bad_pairs_get_a_message(pairs_of, tmp_path, content, options, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        pairs_of(tmp_path / "a.jsonl", **options)


def test_too_many_tokens_are_refused(pairs_of, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_TOKENS", 100)
    with pytest.raises(InputError, match="over 100 tokens"):
        pairs_of(write(tmp_path / "a.jsonl"))


@pytest.mark.parametrize("first_version", [2, 3])
def test_a_later_stage_with_another_template_holds_out_no_trained_row(tokenizer_file, tmp_path, first_version):
    def stage(prompt, **more):
        sources = {"own": PairsConfig([str(write(tmp_path / "a.jsonl", ROWS[:70]))], prompt=prompt)}
        return Pairs(DataConfig(pairs=sources, seq_len=64), 0, None, str(tokenizer_file), **more)

    earlier = stage("{prompt}", version=first_version)
    later = stage("Q: {prompt}", inherited=earlier.consumed(67))
    trained = {response for _, response in first(earlier, 67)}
    held_out = {response for _, response in texts_of(later, later.held_out(0, 1))}
    assert len(held_out) == 3 and not held_out & trained


@pytest.mark.parametrize("is_filled_in", [False, True])
def test_a_held_out_row_is_not_trained_on_through_another_source(tokenizer_file, tmp_path, is_filled_in):
    rows = [row | {"prompt": "Q: " * is_filled_in + row["prompt"]} for row in ROWS[:70]]
    sources = {
        "a": PairsConfig([str(write(tmp_path / "a.jsonl", ROWS[:70]))], prompt="Q: {prompt}"),
        "b": PairsConfig([str(write(tmp_path / "b.jsonl", rows))]),
    }
    pairs = Pairs(DataConfig(pairs=sources, seq_len=64), 0, None, str(tokenizer_file))
    held_out = {response for _, response in texts_of(pairs, pairs.held_out(0, 1))}
    assert held_out and not held_out & {response for _, response in first(pairs, 140)}
