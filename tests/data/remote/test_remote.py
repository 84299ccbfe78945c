import gzip
import json
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest
from data_shards import corpus_of, documents_in, first_windows, random_ids, take, write_megatron, write_raw

from ncp.data.remote import storage, web
from ncp.data.shards import sources
from ncp.errors import InputError

NAMES = ["raw.npy", "real.npy", "pair.bin"]


@pytest.fixture
def local(tmp_path):
    """A mix with one shard of each format."""
    write_raw(tmp_path / "shards/raw.npy", random_ids(9000))
    np.save(tmp_path / "shards/real.npy", random_ids(3000, seed=1))
    write_megatron(tmp_path / "shards/pair", [random_ids(3000, seed=2)], "int32")
    (tmp_path / "mix.txt").write_text("".join(f"{name[:-4]},shards/{name}\n" for name in NAMES))
    return mix_at(tmp_path)


def mix_at(base):
    return corpus_of(mix=f"{base}/mix.txt", seq_len=500, held_out=3)


def assert_same(remote, local):
    assert remote.identity() == local.identity()
    assert remote.held_out_identity() == local.held_out_identity()
    assert np.array_equal(np.concatenate([batch.tokens for batch in take(remote, 3, 9)]), first_windows(local, 27))


@pytest.mark.parametrize("missing_status", [404, 403])
def test_a_web_server_gives_the_same_batches_as_a_folder(server, local, missing_status):
    server.missing_status = missing_status
    assert_same(mix_at(server.url), local)


@pytest.mark.parametrize("fault", ["busy", "hang up", "cut off", "short range", "other range", "stall"])
def test_passing_faults_are_retried(server, local, fault, monkeypatch):
    if fault == "stall":
        monkeypatch.setattr(web, "TIMEOUT_SECONDS", 0.25)
    seen = Counter()

    def at_first(path, start):
        seen[path, start] += 1
        return fault if seen[path, start] == 1 and (fault != "stall" or "raw" in path) else None

    server.fault = at_first
    assert_same(mix_at(server.url), local)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("busy", "HTTP 503"),
        ("cut off", ""),
        ("short range", "got 998 bytes"),
        ("other range", "was asked for"),
    ],
)
def test_a_lasting_fault_stops_the_run_and_names_the_file(server, local, fault, cause):
    corpus = corpus_of(f"{server.url}/shards/raw.npy", seq_len=500)
    server.fault = lambda path, start: fault
    with pytest.raises(InputError, match=rf"cannot read {server.url}/shards/raw\.npy \(tried 27 times\).*{cause}"):
        take(corpus, 1, 2)


@pytest.mark.parametrize("fault", ["whole file", "whole file, chunked"])
def test_a_server_that_ignores_ranges_is_read_rightly_or_refused_at_the_start(server, local, fault, monkeypatch):
    server.fault = lambda path, start: fault
    assert_same(mix_at(server.url), local)
    monkeypatch.setattr(web, "MAX_SKIPPED_BYTES", 5000)
    with pytest.raises(InputError, match="ignores range requests"):
        mix_at(server.url)


def test_only_the_ends_of_a_large_shard_are_fetched_at_the_start(server, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "READ_THROUGH_BYTES", 0)
    path = write_raw(tmp_path / "a.npy", random_ids(500_000))
    assert corpus_of(f"{server.url}/a.npy").identity() == corpus_of(path).identity()
    assert server.bytes_sent < 20_000


def test_windows_are_requested_side_by_side_and_ahead_of_need(server, local):
    corpus = corpus_of(f"{server.url}/shards/raw.npy", seq_len=500)
    together, met = threading.Barrier(16), threading.Event()

    def wait_for_others(path, start):
        if not met.is_set():
            together.wait(timeout=20)
            met.set()

    server.fault = wait_for_others
    take(corpus, 1, 8)
    together.abort()
    assert met.is_set()


def test_a_stalled_server_does_not_keep_the_process_alive(server, local):
    script = f"""
from ncp.data.shards.corpus import Corpus, DataConfig
config = DataConfig(paths=["{server.url}/shards/raw.npy"], seq_len=100)
batches = Corpus(config, 0, 50_000).batches(0, 1, 0, 1)
print(next(batches).tokens.shape)
"""
    first = corpus_of(f"{server.url}/shards/raw.npy", seq_len=100, held_out=256).window(0).start * 2
    server.fault = lambda path, start: "stall" if start != first and 0 < start < 9000 else None
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=25) == "(1, 100)\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.npy", "does not exist"),
        ("empty.npy", "is empty"),
        ("shards", "use a mix file"),
        ("*.npy", "use a mix file"),
    ],
)
def test_bad_addresses_are_named(server, local, tmp_path, name, message):
    (tmp_path / "empty.npy").touch()
    with pytest.raises(InputError, match=message):
        corpus_of(f"{server.url}/{name}")


def test_documents_and_tokenized_folders_come_from_a_faulty_server(server, run_tokenize, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "STREAM_BLOCK_BYTES", 4096)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    (tmp_path / "wiki.json.gz").write_bytes(gzip.compress(lines.encode()))
    faults = iter(20 * [None, "cut off", "busy"])
    server.fault = lambda path, start: next(faults, None)
    out = run_tokenize(f"{server.url}/wiki.json.gz?download=true", held_out=0.2)
    assert sorted(documents_in(out) + documents_in(out, held_out=True)) == sorted(texts)
    server.fault = lambda path, start: None
    assert_same(corpus_of(f"{server.url}/out/", vocab=None, held_out=9), corpus_of(out, vocab=None, held_out=9))


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    storage._connect.cache_clear()
    with pytest.raises(InputError, match=r"aiohttp: pip install 'ncp-pretrain\[data\]'"):
        corpus_of("http://127.0.0.1/a.npy")


@pytest.fixture
def bucket(tmp_path, local, monkeypatch):
    """An S3 server on loopback that holds the mix. Its list of statuses is sent before any real reply."""
    s3fs = pytest.importorskip("s3fs")
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    app, statuses = create_backend_app("s3"), []
    app.before_request(lambda: ("", statuses.pop()) if statuses else None)
    running = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{running.server_port}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    storage._connect.cache_clear()
    store = s3fs.S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True)
    store.mkdir("corpus")
    for path in [tmp_path / "mix.txt", *(tmp_path / "shards").iterdir()]:
        store.pipe(f"corpus/{path.relative_to(tmp_path)}", path.read_bytes())
    yield statuses
    storage._connect.cache_clear()
    running.shutdown()


def test_s3_gives_the_same_batches_as_a_folder(bucket, local, tmp_path):
    remote = mix_at("s3://corpus")
    bucket.extend([503, 500, 503])
    assert_same(remote, local)
    assert not bucket
    for pattern in ("shards", "shards/", "sh*/r*.npy"):
        assert corpus_of(f"s3://corpus/{pattern}").identity() == corpus_of(f"{tmp_path}/{pattern}").identity()
    with pytest.raises(InputError, match=r"s3://corpus/gone\.npy does not exist"):
        corpus_of("s3://corpus/gone.npy")
