import numpy as np
import pytest
from data_shards import (
    VOCAB,
    as_sorted_rows,
    corpus_of,
    counting,
    cut,
    first_windows,
    random_ids,
    take,
    write_megatron,
    write_raw,
)

from ncp.data.config import HeldOutConfig
from ncp.data.shards import sources
from ncp.errors import InputError

DOLMA_VOCAB, DOLMA_EOS = 100_278, 100_257


def assert_reads(corpus, ids):
    assert as_sorted_rows(first_windows(corpus, len(cut(ids)))) == as_sorted_rows(cut(ids))


@pytest.mark.parametrize(
    ("dtype", "vocab", "stated"),
    [
        ("uint16", 65_536, None),
        ("uint32", DOLMA_VOCAB, None),
        ("uint32", 300, "uint32"),
        ("int64", VOCAB, "int64"),
    ],
)
def test_headerless_shards(tmp_path, dtype, vocab, stated):
    ids = np.append(vocab - 1, random_ids(5000, vocab))
    assert_reads(corpus_of(write_raw(tmp_path / "a.npy", ids, dtype), vocab=vocab, dtype=stated), ids)


@pytest.mark.parametrize("dtype", ["uint8", "<u2", ">u4", "<i8"])
@pytest.mark.parametrize("shape", [(96,), (500, 16)])
def test_real_numpy_files_state_their_own_type(tmp_path, dtype, shape):
    ids = random_ids(np.prod(shape), 256)
    np.save(tmp_path / "a.npy", ids.astype(dtype).reshape(shape))
    assert_reads(corpus_of(tmp_path, dtype="uint32"), ids)


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
@pytest.mark.parametrize("name", ["", "text_document", "text_document.bin", "text_document.idx", "text*"])
def test_megatron_pairs_by_any_of_their_names(tmp_path, dtype, name):
    documents = [random_ids(length, seed=length) for length in (50, 3, 120)]
    write_megatron(tmp_path / "text_document", documents, dtype)
    assert_reads(corpus_of(tmp_path / name), np.concatenate(documents))


def test_folders_are_searched_through_links_and_without_hidden_or_other_files(tmp_path):
    ids = random_ids(160)
    write_raw(tmp_path / "in[1]/deep/a.NPY", ids[:80])
    write_raw(tmp_path / "elsewhere/b.bin", ids[80:])
    (tmp_path / "in[1]/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in[1]/deep/loop").symlink_to(tmp_path / "in[1]")
    for name in ("._a.npy", "a.csv.gz", "manifest.json"):
        (tmp_path / "in[1]" / name).write_text("{}")
    assert_reads(corpus_of(tmp_path / "in[1]", tmp_path / "in[1]/deep"), ids)


@pytest.mark.parametrize(
    ("written", "read", "ids_below", "vocab"),
    [
        ("uint32", "uint16", DOLMA_VOCAB, DOLMA_VOCAB),
        ("uint32", "uint16", 262_144, 262_144),
        ("uint32", None, VOCAB, VOCAB),
        ("uint32", None, 10, 10),
        ("uint16", "uint32", VOCAB, VOCAB),
        ("uint16", None, VOCAB, DOLMA_VOCAB),
        ("uint64", None, VOCAB, VOCAB),
        ("uint64", None, DOLMA_VOCAB, DOLMA_VOCAB),
    ],
)
def test_the_wrong_type_is_refused_and_the_right_one_named(tmp_path, written, read, ids_below, vocab):
    path = write_raw(tmp_path / "a.npy", random_ids(4000, ids_below), written)
    with pytest.raises(InputError, match=rf"a\.npy is read as .* set data\.dtype={written}"):
        corpus_of(path, dtype=read, vocab=vocab)


@pytest.mark.parametrize(("dtype", "vocab"), [("uint16", VOCAB), ("uint32", DOLMA_VOCAB)])
def test_a_table_of_numbers_is_not_taken_for_the_wrong_type(tmp_path, dtype, vocab):
    ids = random_ids(4000)
    ids[1::2] = 11
    assert_reads(corpus_of(write_raw(tmp_path / "a.npy", ids, dtype), vocab=vocab), ids)


def cut_short(path, by):
    path.write_bytes(path.read_bytes()[:-by])


def damage(kind, folder):
    """Makes a bad input, and returns the path that a recipe would give."""
    ids, path = random_ids(100), folder / "a.npy"
    match kind:
        case "empty":
            path.touch()
        case "odd size":
            path.write_bytes(ids.astype("<u2").tobytes()[:-1])
        case "large id":
            write_raw(path, [*ids, VOCAB])
        case "negative id":
            np.save(path, np.append(ids, -100))
        case "floats":
            np.save(path, ids.astype(float))
        case "by column":
            np.save(path, ids.reshape(10, 10).T)
        case "short array" | "short header":
            np.save(path, ids)
            cut_short(path, 8 if kind == "short array" else 880)
        case "pointer":
            path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n")
        case "short bin" | "short idx":
            write_megatron(folder / "a", [ids], "int32")
            cut_short(folder / f"a.{kind[-3:]}", 20)
            return folder
        case "documents":
            return write_raw(folder / "a.jsonl", ids)
        case "no shards":
            return folder
        case "no match":
            return folder / "*.npy"
    return path


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("missing", "a.npy does not exist"),
        ("empty", "a.npy is empty"),
        ("odd size", "a.npy has 199 bytes, which is no whole number of uint16"),
        ("large id", "a.npy has id 50000 at token 100, beyond the vocabulary"),
        ("negative id", "a.npy has id -100"),
        ("floats", "a.npy holds float64"),
        ("by column", "a.npy is stored column by column"),
        ("short array", "a.npy has 920 bytes, but its NumPy header calls for 928"),
        ("short header", "a.npy has a damaged NumPy header"),
        ("pointer", "a.npy holds text, not token ids"),
        ("short bin", "a.bin has 380 bytes, but .*a.idx calls for 400"),
        ("short idx", "a.idx is cut short"),
        ("documents", "a.jsonl is not a token shard"),
        ("no shards", "holds no .npy or .bin shards"),
        ("no match", "nothing matches"),
    ],
)
def test_bad_shards_are_named_before_training(tmp_path, kind, message):
    with pytest.raises(InputError, match=message):
        corpus_of(damage(kind, tmp_path))


def test_an_id_beyond_the_vocabulary_deep_in_a_shard(tmp_path, monkeypatch):
    ids = random_ids(16_000)
    ids[8001] = 60_000
    path, message = write_raw(tmp_path / "a.npy", ids), r"a\.npy has id 60000 at token 8,001"
    with pytest.raises(InputError, match=message):
        corpus_of(path)
    monkeypatch.setattr(sources, "READ_THROUGH_BYTES", 0)
    large = corpus_of(path, seq_len=100)
    with pytest.raises(InputError, match=message):
        take(large, 10, 16)


def test_shards_made_elsewhere_give_away_their_tokenizer_by_their_last_id(tmp_path):
    dolma = write_raw(tmp_path / "dolma.npy", [*random_ids(99), DOLMA_EOS], "uint32")
    gpt2 = write_raw(tmp_path / "gpt2.npy", [*random_ids(99), 50_256], "uint32")
    assert corpus_of(dolma, vocab=DOLMA_VOCAB).eos_id == DOLMA_EOS
    with pytest.raises(InputError, match=r"different tokenizers: .*gpt2\.npy .*dolma\.npy"):
        corpus_of(dolma, gpt2, vocab=DOLMA_VOCAB)
    with pytest.raises(InputError, match=r"different tokenizers: .*gpt2\.npy .*dolma2-tokenizer"):
        corpus_of(gpt2, vocab=DOLMA_VOCAB, tokenizer="allenai/dolma2-tokenizer")


MIX = "# The web\nweb,pre/{TOKENIZER}/a.npy\ncode,pre/{TOKENIZER}/c.npy\nweb,pre/{TOKENIZER}/b.npy\n"


@pytest.fixture
def mix_files(tmp_path):
    a, b, c = (counting(tmp_path / f"pre/x/y/{name}.npy", 1000 * n + 300, 9) for n, name in enumerate("abc"))
    return {"web": [a, b], "code": [c]}


@pytest.mark.parametrize(
    "saved",
    [
        MIX,
        "\ufeff" + MIX,
        "\ufeff" + MIX.partition("\n")[2],
        MIX.replace("\n", "\r\n"),
        MIX.replace("\n", "\r"),
        MIX.replace("\n", "\n\n \n,\n"),
        MIX.replace(",", " , ").strip(),
    ],
)
def test_a_mix_file_equals_the_sources_that_it_lists(tmp_path, mix_files, saved):
    (tmp_path / "mix.txt").write_bytes(saved.encode())
    mixed, listed = (
        corpus_of(mix=str(tmp_path / "mix.txt"), mix_tokenizer="x/y"),
        corpus_of(sources=mix_files),
    )
    assert mixed.identity() == listed.identity()
    assert np.array_equal(first_windows(mixed, 27), first_windows(listed, 27))


def test_a_held_out_mix_has_its_own_tokenizer_name_under_the_same_base(tmp_path, mix_files):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/mix.txt").write_text(MIX)
    (tmp_path / "lists/val.txt").write_text("wiki,val_{TOKENIZER}/0.npy")
    counting(tmp_path / "val_z/0.npy", 40_000, 2)
    held_out = HeldOutConfig(mix=f"{tmp_path}/lists/val.txt", mix_tokenizer="z")
    corpus = corpus_of(mix=f"{tmp_path}/lists/mix.txt", mix_base=f"{tmp_path}/", tokenizer="x/y", held_out=held_out)
    assert (corpus.held_out_names, corpus.held_out(0, 1).tokens[:, 0].tolist()) == (
        ["wiki"],
        [40_000, 40_008],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n# note\na.npy\n", "mix.txt, line 3: expected 'label,path.npy'"),
        (b"web,a.npy,0.5\n", "mix.txt, line 1: expected"),
        (MIX.encode(), "line 2: set data.mix_tokenizer"),
        (b"# nothing\n", "lists no shards"),
        (MIX.encode("utf-16"), "not UTF-8"),
        (b"web,gone.npy\n", "gone.npy does not exist"),
    ],
)
def test_bad_mix_files_are_named_by_line(tmp_path, content, message):
    (tmp_path / "mix.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        corpus_of(mix=str(tmp_path / "mix.txt"))
