"""What a run asks of remote hosts: how much, how soon again, and with which credentials."""

import json
import pickle
from concurrent.futures import Future
from contextlib import closing
from email.utils import formatdate
from itertools import count, islice

import fsspec
import numpy as np
import pytest
from data_hub import NAME, handler_for
from data_server import FaultyServer
from data_shards import corpus_of, first_windows, random_ids, write_raw
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ncp.data import prefetch
from ncp.data.config import DataConfig, HeldOutConfig
from ncp.data.remote import retry, storage
from ncp.data.shards import corpus as corpus_module
from ncp.data.shards import sources
from ncp.data.shards.corpus import Corpus
from ncp.errors import InputError


class Clock:
    """Time that passes only in pauses."""

    now = 0.0

    def pause(self, seconds):
        self.now += seconds
        return True


@pytest.fixture
def clock(server, monkeypatch):
    """The real lengths of the pauses, with the least jitter."""
    clock = Clock()
    fakes = {"pause": clock.pause, "monotonic": lambda: clock.now, "_jitter": min, "_held_until": {}}
    for name, value in (fakes | {"FIRST_PAUSE_SECONDS": 0.25, "LONGEST_PAUSE_SECONDS": 30.0}).items():
        monkeypatch.setattr(retry, name, value)
    return clock


@pytest.fixture
def url(server, tmp_path):
    (tmp_path / "a").write_bytes(b"content")
    return f"{server.url}/a"


def refuse_until(server, clock, seconds, status, headers=None):
    server.fault = lambda path, start: (status, headers or {}) if clock.now < seconds else None


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "10"}, 10),
        (503, {"Retry-After": "600"}, 600),
        (403, {"Retry-After": "45"}, 45),
        (429, {"Retry-After": formatdate(1e9 + 90, usegmt=True), "Date": formatdate(1e9, usegmt=True)}, 90),
        (429, {"RateLimit": '"resolvers";r=0;t=280'}, 280),
    ],
)
def test_a_host_is_asked_again_when_it_said(server, clock, url, status, headers, seconds):
    refuse_until(server, clock, seconds, status, headers)
    assert storage.read_all(url) == b"content"
    assert (clock.now, len(server.requests)) == (seconds, 2)


def test_waiting_as_told_uses_no_attempts_but_has_an_end(server, clock, url):
    refuse_until(server, clock, 400, 429, {"Retry-After": "10"})
    assert storage.read_all(url) == b"content"
    refuse_until(server, clock, 1e9, 429, {"Retry-After": "100"})
    with pytest.raises(InputError, match=f"cannot read {url}: HTTP 429"):
        storage.read_all(url)
    assert clock.now == 400 + 900


def test_one_reply_holds_back_every_read_from_that_host(server, clock, url, monkeypatch):
    refuse_until(server, clock, 60, 429, {"Retry-After": "60"})
    with monkeypatch.context() as given_up, pytest.raises(InputError):
        given_up.setattr(retry, "pause", lambda seconds: False)
        storage.read_all(url)
    assert storage.read_all(url) == b"content"
    assert (clock.now, len(server.requests)) == (60, 2)


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "soon"}, {"Retry-After": "0"}])
def test_a_start_outlasts_a_window_of_429(server, clock, url, headers):
    refuse_until(server, clock, 301, 429, headers)
    assert storage.read_all(url) == b"content"


@pytest.mark.parametrize("status", [403, 429, 503])
def test_a_run_under_way_outlasts_a_window(server, clock, tmp_path, status):
    ids = random_ids(1000)
    write_raw(tmp_path / "a.npy", ids)
    shard = corpus_of(f"{server.url}/a.npy").window(0).shard
    refuse_until(server, clock, 400, status)
    assert np.array_equal(shard.read(100, 50, 50_000), ids[100:150])


@pytest.mark.parametrize("status", [401, 403, 404, 503])
def test_a_start_fails_soon_on_other_refusals(server, clock, url, status):
    refuse_until(server, clock, 1e9, status, {"RateLimit": '"resolvers";r=2999;t=280'})
    with pytest.raises(InputError, match=url):
        storage.read_all(url)
    assert clock.now < 5


def test_a_throttled_manifest_is_not_taken_for_an_absent_one(server, clock, run_tokenize, texts, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    out = run_tokenize(tmp_path / "a.jsonl", held_out=0.2)

    def throttle_from_the_manifest_on(path, start):
        return (403, {}) if clock.now < 100 and any("manifest" in each for each, _ in server.requests) else None

    server.fault = throttle_from_the_manifest_on
    remote = corpus_of(f"{server.url}/out/part-000000.npy", held_out=9)
    assert clock.now >= 100
    assert remote.held_out_identity() == corpus_of(out, held_out=9).held_out_identity()


@pytest.mark.parametrize(("is_ready", "ahead"), [(True, 2), (False, 64)])
def test_a_rank_reads_further_ahead_only_while_it_has_to_wait(server, tmp_path, monkeypatch, is_ready, ahead):
    write_raw(tmp_path / "a.npy", random_ids(9000))
    corpus, asked = corpus_of(f"{server.url}/a.npy"), []
    expected = first_windows(corpus, 80)
    monkeypatch.setattr(prefetch, "Future", type("Known", (Future,), {"done": lambda self: is_ready}))
    monkeypatch.setattr(corpus_module, "count", lambda *given: (asked.append(n) or n for n in count(*given)))
    with closing(corpus.batches(0, 1, 0, 1)) as batches:
        first = next(batches)
        assert len(asked) == 3
        assert np.array_equal([batch.tokens[0] for batch in [first, *islice(batches, 79)]], expected)
    assert len(asked) == 80 + ahead


@pytest.fixture
def mix(server, tmp_path):
    """Opens a mix of 30 remote shards and a local one, with what an earlier opening knew."""
    for number in range(30):
        write_raw(tmp_path / f"{number}/a.npy", random_ids(9000, seed=number))
    (tmp_path / "mix.txt").write_text("".join(f"s{number % 3},{number}/a.npy\n" for number in range(30)))
    held_out = HeldOutConfig(paths=[write_raw(tmp_path / "local.npy", random_ids(800, seed=99))])
    config = DataConfig(mix=f"{server.url}/mix.txt", seq_len=100, held_out=held_out)
    return lambda known=None: Corpus(config, 0, 50_000, json.loads(json.dumps(known)))


@pytest.mark.parametrize("read_through", [False, True])
def test_a_resume_asks_only_for_a_few_shards_again(server, mix, monkeypatch, read_through):
    monkeypatch.setattr(sources, "READ_THROUGH_BYTES", read_through << 30)
    first = mix()
    server.requests.clear()
    again = pickle.loads(pickle.dumps(mix(first.remote_facts)))
    asked = [path for path, _ in server.requests]
    assert len(asked) == 8 * (2 + read_through) and all(path.endswith(".npy") for path in asked)
    assert (again.identity(), again.remote_facts) == (first.identity(), first.remote_facts)
    assert np.array_equal(first_windows(again, 20), first_windows(first, 20))


def test_what_was_known_yields_to_what_has_changed(mix, tmp_path):
    first = mix()
    assert corpus_of(tmp_path / "local.npy").remote_facts == {}
    write_raw(tmp_path / "local.npy", random_ids(800, seed=98))
    assert mix(first.remote_facts).held_out_identity() == mix().held_out_identity() != first.held_out_identity()
    for number in range(23):  # So that any 8 of the 30 include one.
        write_raw(tmp_path / f"{number}/a.npy", random_ids(9000, seed=100 + number))
    assert mix(first.remote_facts).identity() == mix().identity() != first.identity()


def test_facts_of_another_version_are_ignored(mix):
    first = mix()
    other = {"version": -1, "answers": dict.fromkeys(first.remote_facts["answers"], "in another form")}
    assert mix(other).identity() == first.identity()


def test_a_resume_keeps_the_listing_and_manifest_of_a_folder(server, run_tokenize, texts, tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(texts))
    run_tokenize(tmp_path / "a.txt")
    config = DataConfig(paths=[f"{server.url}/out"], seq_len=500)
    first = Corpus(config, 0, None)
    (tmp_path / "out/manifest.json").unlink()
    again = Corpus(config, 0, None, json.loads(json.dumps(first.remote_facts)))
    assert (again.identity(), again.vocab_size) == (first.identity(), 500)


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    """The server as the Hub, for a user who has a token, and the entry in .netrc that git's users have."""
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password word")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    for name, value in {
        "ENDPOINT": server.url,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    storage._connect.cache_clear()
    yield server
    storage._connect.cache_clear()


@pytest.mark.parametrize(
    ("path", "served"),
    [
        ("datasets/owner/name/in/a b.npy", "datasets/owner/name/resolve/main/in/a b.npy"),
        ("datasets/owner/name@v1/a.npy", "datasets/owner/name/resolve/v1/a.npy"),
        ("owner/name@refs/pr/3/a.npy", "owner/name/resolve/refs/pr/3/a.npy"),
    ],
)
def test_a_window_of_a_hub_file_is_one_request_for_its_bytes_with_the_token(hub, tmp_path, path, served):
    ids = random_ids(100_000).astype("<u2")
    write_raw(tmp_path / served, ids)
    assert storage.read_range(f"hf://{path}", 2000, 32_768) == (ids.tobytes()[2000:][:32_768], 200_000)
    ((_, headers),) = hub.requests
    assert (headers["Range"], headers["Authorization"]) == ("bytes=2000-34767", "Bearer hf_dummy")


@pytest.mark.parametrize("pattern", ["@v1/shards", "/shards/*.npy"])
def test_folders_and_globs_on_the_hub(hub, tmp_path, pattern):
    commit = "a" * 40
    local = corpus_of(write_raw(tmp_path / commit / "shards/a.npy", random_ids(9000)))
    hub.RequestHandlerClass = handler_for({"main": commit, "v1": commit})
    assert np.array_equal(first_windows(corpus_of(f"hf://datasets/{NAME}{pattern}"), 9), first_windows(local, 9))


def test_the_token_goes_to_the_hub_and_to_no_other_host(hub, url, tmp_path):
    other = FaultyServer(tmp_path)
    try:
        hub.fault = lambda path, start: (302, {"Location": f"{other.url}/a"})
        assert storage.read_all(url) == storage.read_all(f"{other.url}/a") == b"content"
    finally:
        other.stop()
    assert [headers["Authorization"] for _, headers in hub.requests] == ["Bearer hf_dummy"]
    assert ["hf_dummy" in str(headers) for _, headers in other.requests] == [False, False]


def test_other_protocols_do_not_read_ahead():
    content, fetched = bytes(range(256)) * 40_000, []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append((start, end))
            return content[start:end]

    class Store(AbstractFileSystem):
        def info(self, path):
            return {"size": len(content), "type": "file"}

        def _open(self, path, **_):
            return File(self, path)

    fsspec.register_implementation("buffered", Store, clobber=True)
    assert storage.read_range("buffered://a", 1000, 500)[0] == content[1000:1500]
    assert fetched == [(1000, 1500)]
