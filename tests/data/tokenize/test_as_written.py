"""Documents and pairs are read as their files spell them, directly and as data sets."""

import datetime
import io
import json
import os
import random
import subprocess
import sys
import threading
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_hub import NAME, handler_for

from ncp.data.config import DataConfig, HeldOutConfig, PairsConfig
from ncp.data.pairs.pairs import Pairs
from ncp.data.tokenize.documents import Selection, find_inputs
from ncp.errors import InputError

TEXTS = ["007", "2.50", "1969-07-20", "NA", "null", "true", "1e3", ' say "a, b"\r\nthen c ']


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()


@pytest.fixture
def responses(tokenizer_file):
    def read(path, **more):
        sources = {"own": PairsConfig([str(path)], prompt="{id}:", response="{text}")}
        config = DataConfig(pairs=sources, seq_len=64, held_out=HeldOutConfig(windows=0))
        pairs = Pairs(config, 0, None, str(tokenizer_file), **more)
        rows = {pairs.tokenizer.decode(pairs.pair(position)[1].ids[:-1].tolist()) for position in range(16)}
        return [row.partition(":")[2] for row in sorted(rows)]

    return read


def documents(path):
    records = [record for each in find_inputs([str(path)], Selection(), "")[0] for record in each.records()]
    return [record.fault or record.text for record in records]


def table(rows, delimiter):
    cells = ((row["id"], '"' + row["text"].replace('"', '""') + '"') for row in rows)
    return "".join(delimiter.join(line) + "\n" for line in [("id", "text"), *cells])


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def zipped(path, rows):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.jsonl", json_lines(rows[:1]))
        archive.writestr("b.jsonl", json_lines(rows[1:]))


WRITERS = {
    "a.csv": lambda path, rows: path.write_text(table(rows, ",")),
    "a.tsv": lambda path, rows: path.write_text(table(rows, "\t")),
    "a.jsonl": lambda path, rows: path.write_text(json_lines(rows)),
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "a.zip": zipped,
    "a.parquet": lambda path, rows: pq.write_table(
        pa.Table.from_pylist([row | {"text": row["text"].encode()} for row in rows]), path
    ),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("values", [TEXTS, TEXTS[:2], ["1969-07-20", "1989-11-09"]], ids=["mixed", "numbers", "dates"])
def test_text_that_looks_like_another_type_stays_as_written(tmp_path, responses, name, values):
    WRITERS[name](path := tmp_path / "set" / name, [{"id": str(n), "text": text} for n, text in enumerate(values)])
    for source in [f"hf:{path.parent}", *([] if name in ("a.json", "a.zip") else [path])]:
        assert documents(source) == responses(source) == values


def test_json_numbers_keep_their_spelling_and_nan_is_missing_except_in_older_runs(tmp_path, responses):
    values = ["2.50", "1e3", "true", "NaN", "12"]
    (path := tmp_path / "a.jsonl").write_text("".join(f'{{"id": {n}, "text": {v}}}\n' for n, v in enumerate(values)))
    assert responses(path) == ["2.50", "1e3", "true", "12"]
    assert responses(path, version=2) == ["2.5", "1000.0", "True", "nan", "12"]


def test_an_older_run_keeps_the_types_that_the_library_gave_its_data_set(tmp_path, responses):
    (tmp_path / "set/a.csv").write_text("id,text\na,007\nb,2.50\n")
    assert responses(f"hf:{tmp_path}/set", version=2) == ["7.0", "2.5"]


def test_typed_parquet_values_have_their_plain_spelling_or_are_refused(tmp_path, responses):
    def read(values, kind=None):
        pq.write_table(pa.table({"id": ["a", "b"], "text": pa.array(values, kind)}), tmp_path / "a.parquet")
        return responses(tmp_path / "a.parquet")

    assert read([0.1, float("nan")], pa.float32()) == ["0.1"]
    assert read([datetime.date(1969, 7, 20), None]) == ["1969-07-20"]
    with pytest.raises(InputError, match=r"row 1: \{text\} is a datetime"):
        read([datetime.datetime(1969, 7, 20)] * 2)
    with pytest.raises(InputError, match="row 2: not UTF-8"):
        read([b"a", b"\xff"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\na,one, two\n", "line 2: has 3 cell"),
        ('id,text\na,"open\nb,two\n', "cannot read"),
        ("id,text,text\na,b,c\n", "two columns named 'text'"),
        ("id,text\na,b\nid,text\nc,d\n", "line 3: repeats the header"),
        ("id;text\na;b\n", "no field 'id'.*id;text"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, responses, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        responses(tmp_path / "a.csv")


@pytest.mark.parametrize(("read", "ignored"), [("train.jsonl", "extra.jsonl"), ("train-0.jsonl", "more/notes.csv")])
def test_a_folder_is_refused_if_the_library_would_ignore_one_of_its_files(tmp_path, responses, read, ignored):
    (tmp_path / "set/more").mkdir()
    for name in read, "test.jsonl":
        (tmp_path / "set" / name).write_text(json_lines([{"id": "a", "text": name}]))
    assert documents(f"hf:{tmp_path}/set") == [read]
    (tmp_path / "set" / ignored).write_text("{}\n")
    for reader in documents, responses:
        with pytest.raises(InputError, match=f"{ignored} would be in no split"):
            reader(f"hf:{tmp_path}/set")


@pytest.mark.parametrize("text_field", ["text", None])
def test_a_file_is_read_once_if_it_is_also_in_a_data_set(tmp_path, text_field):
    (path := tmp_path / "set/a.jsonl").write_text(json_lines([{"text": "a"}]))
    assert len(find_inputs([f"hf:{path.parent}", str(path)], Selection(text_field), "")[0]) == 1


def test_a_card_gives_the_layout_of_its_tables(tmp_path, responses):
    card = "---\nconfigs:\n- config_name: default\n  data_files: a.csv\n  sep: ';'\n  names: [id, text]\n%s---\n"
    (tmp_path / "set/a.csv").write_text("a;007\nb;1,5\n")
    (tmp_path / "set/README.md").write_text(card % "")
    assert responses(f"hf:{tmp_path}/set") == ["007", "1,5"]
    (tmp_path / "set/README.md").write_text(card % "  skiprows: 1\n")
    with pytest.raises(InputError, match="its card sets skiprows"):
        responses(f"hf:{tmp_path}/set")


def test_a_data_set_of_parquet_is_read_on_the_calling_thread_and_only_as_far_as_needed(tmp_path, monkeypatch):
    """A read that Arrow still has under way when the interpreter ends aborts the process."""
    draw, reads = random.Random(0), []
    texts = [draw.randbytes(1000).hex() for _ in range(4096)]
    pq.write_table(pa.table({"text": texts}), path := tmp_path / "set/a.parquet", row_group_size=256)

    class Watched(io.FileIO):
        def read(self, size=-1):
            reads.append((threading.get_ident(), size))
            return super().read(size)

    monkeypatch.setattr("ncp.data.tokenize.records.open_stream", Watched)
    (part,) = find_inputs([f"hf:{path.parent}"], Selection(), "")[0]
    assert next(part.records()).text == texts[0]
    assert {thread for thread, _ in reads} == {threading.get_ident()}
    assert sum(size for _, size in reads) < path.stat().st_size / 4


@pytest.mark.slow
def test_a_table_on_the_hub_is_read_as_written_and_again_without_a_network(tmp_path, server):
    commit = "a" * 40
    (tmp_path / commit).mkdir()
    (tmp_path / commit / "train.csv").write_text("id,text\n01,007\n02,2.50\n")
    server.RequestHandlerClass = handler_for({"main": commit})
    # The client reads its address and its offline switch when it is imported, so each reading needs a new process.
    script = f"""
from ncp.data.tokenize.documents import Selection, find_inputs
print([record.row["text"] for record in find_inputs(["hf:{NAME}"], Selection(None), "")[0][0].records()])
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "DO_NOT_TRACK": "1"}
    for more in {}, {"HF_HUB_OFFLINE": "1"}:
        command = [sys.executable, "-c", script]
        result = subprocess.run(command, cwd=tmp_path, env=environment | more, capture_output=True, text=True)
        assert result.stdout.strip() == "['007', '2.50']", result.stderr


def test_a_quote_in_a_tsv_file_does_not_merge_rows(tmp_path, responses):
    (tmp_path / "a.tsv").write_text('id\ttext\na\tone\n\nb\t"open\nc\ttwo\nd\t12 in"\n')
    for reader in documents, responses:
        with pytest.raises(InputError, match="line 4: a cell begins with a quote that closes on line 6"):
            reader(tmp_path / "a.tsv")


@pytest.mark.parametrize("name", ["b.csv", "b.json", "b.tsv.gz"])
def test_a_folder_of_pairs_is_refused_if_rows_would_be_left_out_except_in_older_runs(tmp_path, responses, name):
    (tmp_path / "set/a.jsonl").write_text(json_lines([{"id": "a", "text": "one"}]))
    (tmp_path / "set" / name).touch()
    with pytest.raises(InputError, match=f"set holds {name[1:]} files"):
        responses(tmp_path / "set")
    assert responses(tmp_path / "set", version=2) == responses(tmp_path / "set/*.jsonl") == ["one"]
