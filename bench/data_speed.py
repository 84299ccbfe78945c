"""The data layer against its targets: `python bench/data_speed.py`.

Each figure is the best of a few rounds. Rivals take turns, so that a busy machine slows both.
"""

import importlib.util
import json
import multiprocessing
import resource
import socket
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from ncp.data.config import DataConfig, HeldOutConfig
from ncp.data.shards.corpus import Corpus
from ncp.data.shards.shard import Shard
from ncp.data.tokenize.documents import Selection, find_inputs
from ncp.data.tokenize.tokenizer_files import load_tokenizer
from ncp.data.tokenize.tokenizer_training import train_tokenizer
from ncp.data.tokenize.tokenizing import Settings, tokenize_to_shards

ROUNDS = 3
VOCAB, SEQ_LEN, BATCH = 100_278, 4096, 16
FILES, TOKENS_A_FILE = 8, 8 << 20
DELAY_SECONDS = 0.05
SPAWN = multiprocessing.get_context("spawn")

#: What was measured, the result, the target, and whether it is met (None if there is nothing to judge).
Row = tuple[str, str, str, bool | None]


def best_of(*measures: Callable[[], float]) -> list[float]:
    return np.max([[measure() for measure in measures] for _ in range(ROUNDS)], axis=0).tolist()


def in_new_process(function: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    """The function's result, and the peak memory in MB of a process that did nothing else."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(_with_peak_memory, function, *arguments).result()


def _with_peak_memory(function: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    result = function(*arguments)
    if sys.platform == "linux":  # There, getrusage counts the memory of the parent too.
        return result, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def tokens_a_second(batches: Iterator[Any], count: int) -> float:
    next(batches)
    start = time.perf_counter()
    for _ in range(count):
        next(batches)
    return count * BATCH * SEQ_LEN / (time.perf_counter() - start)


def our_speed(paths: list[str], count: int) -> float:
    corpus = Corpus(DataConfig(paths=paths, seq_len=SEQ_LEN, held_out=HeldOutConfig(windows=0)), 0, VOCAB)
    with closing(corpus.batches(0, BATCH, 0, 1)) as batches:
        return tokens_a_second(batches, count)


def olmo_core_speed(paths: list[str], count: int, work_dir: str, **options: int) -> float:
    from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig

    tokenizer = TokenizerConfig.dolma2()
    dataset = NumpyFSLDatasetConfig(paths=paths, sequence_length=SEQ_LEN, tokenizer=tokenizer, work_dir=work_dir)
    config = NumpyDataLoaderConfig(global_batch_size=BATCH * SEQ_LEN, seed=0, **options)  # type: ignore[arg-type]
    loader = config.build(dataset.build())
    loader.reshuffle(1, in_memory=True)
    batches = iter(loader)
    speed = tokens_a_second(batches, count)
    for _ in batches:  # Its threads end only with the epoch.
        pass
    return speed


def local_rows(paths: list[str], folder: Path) -> Iterator[Row]:
    count = FILES * TOKENS_A_FILE // (BATCH * SEQ_LEN) - 1
    rivals = []
    if importlib.util.find_spec("olmo_core"):
        settings = [{}, {"num_threads": 0}, {"num_workers": 2}]
        rivals = [partial(olmo_core_speed, paths, count, str(folder / "work"), **each) for each in settings]
    ours, *theirs = best_of(partial(our_speed, paths, count), *rivals)
    yield "Local shards", f"{ours / 1e6:.0f}M tokens/s", "20M or more", ours >= 20e6
    if theirs:
        result = f"{ours / max(theirs):.1f}x its {max(theirs) / 1e6:.0f}M tokens/s"
        yield "  against OLMo-core's best setting", result, "ahead", ours > max(theirs)
    else:
        yield "  against OLMo-core", "not installed", "ahead", None


def serve_slowly(folder: Path, listener: socket.socket) -> None:
    import asyncio

    from aiohttp import web

    @web.middleware
    async def delay(request: web.Request, handler: Any) -> Any:
        await asyncio.sleep(DELAY_SECONDS)
        return await handler(request)

    app = web.Application(middlewares=[delay])
    app.router.add_static("/", folder)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextmanager
def slow_server(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = SPAWN.Process(target=serve_slowly, args=(folder, listener))
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()
            server.join()


def web_rows(paths: list[str], url: str) -> Iterator[Row]:
    (speed,) = best_of(partial(our_speed, [f"{url}/{Path(path).name}" for path in paths], 80))
    yield "HTTP, 50 ms a request", f"{speed / 1e6:.2f}M tokens/s", "0.2M or more", speed >= 2e5


def write_sparse_mix(folder: Path, files: int, tokens: int) -> Path:
    folder.mkdir()
    for number in range(files):
        with (folder / f"{number}.npy").open("wb") as file:
            file.truncate(4 * (tokens // files + number))
    (folder / "mix.txt").write_text("".join(f"source{number % 65},{number}.npy\n" for number in range(files)))
    return folder / "mix.txt"


def seconds_to_first_batch(mix: str) -> float:
    """From the recipe to a whole batch of 512 windows, at step 1,400,000."""
    Shard.check_for_hole = lambda *_: None  # type: ignore[method-assign]  # These sparse files are all hole.
    start = time.perf_counter()
    corpus = Corpus(DataConfig(mix=mix, seq_len=8192), 0, VOCAB)
    with closing(corpus.batches(1_400_000 * 512, 512, 0, 1)) as batches:
        corpus.identity(), next(batches)
        return time.perf_counter() - start


def start_rows(folder: Path, url: str) -> Iterator[Row]:
    large, small = (
        write_sparse_mix(folder / "6T", 1000, 6 * 10**12),
        write_sparse_mix(folder / "small", 4, 10**8),
    )
    seconds, memory = min(in_new_process(seconds_to_first_batch, str(large)) for _ in range(ROUNDS))
    extra = memory - min(in_new_process(seconds_to_first_batch, str(small))[1] for _ in range(ROUNDS))
    yield "Opening a 6T-token, 1,000-file mix", f"{seconds:.2f} s", "under 10 s", seconds < 10
    yield "  memory beyond a 100M-token mix", f"{extra:+.0f} MB", "under 200 MB", extra < 200
    seconds = min(in_new_process(seconds_to_first_batch, f"{url}/6T/mix.txt")[0] for _ in range(ROUNDS))
    yield "  over HTTP, 50 ms a request", f"{seconds:.1f} s", "under 10 s", seconds < 10


def tokenize_speed(source: Path, tokenizer: Path) -> float:
    with tempfile.TemporaryDirectory(dir=source.parent) as out:
        start = time.perf_counter()
        inputs, _ = find_inputs([str(source)], Selection(), out)
        manifest = tokenize_to_shards(inputs, Path(out), Settings(tokenizer=str(tokenizer)))
        return sum(manifest.shards.values()) / (time.perf_counter() - start)


def library_speed(texts: list[str], tokenizer: Path) -> float:
    """Its fastest call, on text that is already in memory, without even fetching the ids."""
    loaded, tokens = load_tokenizer(str(tokenizer)).backend, 0
    start = time.perf_counter()
    for first in range(0, len(texts), 1000):
        tokens += sum(map(len, loaded.encode_batch_fast(texts[first : first + 1000], add_special_tokens=False)))
    return tokens / (time.perf_counter() - start)


def tokenize_rows(folder: Path) -> Iterator[Row]:
    library = Path(sysconfig.get_path("stdlib"))
    files = [path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts]
    text = "".join(path.read_text("utf-8", "replace") for path in files)[:20_000_000]
    texts = [text[start : start + 4000] for start in range(0, len(text), 4000)]
    train_tokenizer(texts[::4], 16_384).save(folder)
    lines = "".join(json.dumps({"text": each}) + "\n" for each in texts)
    once, five_times = folder / "once.jsonl", folder / "five.jsonl"
    once.write_text(lines)
    five_times.write_text(5 * lines)

    ours, theirs = best_of(partial(tokenize_speed, once, folder), partial(library_speed, texts, folder))
    result = f"{ours / theirs:.0%} of its {theirs / 1e6:.1f}M tokens/s"
    yield "Tokenizing, against the library", result, "80% or more", ours >= 0.8 * theirs
    small, large = (in_new_process(tokenize_speed, source, folder)[1] for source in (once, five_times))
    yield (
        "  memory for 1 and 5 times the text",
        f"{small:.0f} and {large:.0f} MB",
        "within 20%",
        large < 1.2 * small,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [str(folder / f"{number}.npy") for number in range(FILES)]
        for seed, path in enumerate(paths):
            np.random.default_rng(seed).integers(0, VOCAB, TOKENS_A_FILE, np.uint32).tofile(path)
        rows = list(local_rows(paths, folder))
        with slow_server(folder) as url:
            rows += [*web_rows(paths, url), *start_rows(folder, url)]
        rows += tokenize_rows(folder)
    table = Table("Data", "Measured", "Target", "Met", box=None)
    for *cells, met in rows:
        table.add_row(*map(str, cells), {True: "yes", False: "NO", None: ""}[met])
    Console(width=100, markup=False).print(table)


if __name__ == "__main__":
    main()
