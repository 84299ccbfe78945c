"""Tries everything that only a GPU runs, unattended and offline, and ends with one table: `make gpu-check`.

Each part of `gpu_parts.py` is a process with a deadline, so that a crash or a hang costs only its own rows.
Without a GPU the same parts run at small sizes on the CPU. This file needs only the standard library.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from threading import Semaphore

HERE = Path(__file__).resolve().parent
#: Stages run in turn, and the parts of a stage side by side, each for at most so many seconds.
#: The first stage mostly waits for compilers, and fills their caches. Timed parts have the GPU to themselves.
STAGES = [
    dict.fromkeys(["training", "selective", "full", "kernels", "tasks", "long-context", "ranks", "memory"], 270)
    | dict.fromkeys(["warm-prototype", "warm-8.9b", "warm-190m", "warm-peers"], 270),
    {"190m": 90},
    {"step": 120},
    {"kernel-speed": 80},
    {"peers": 90},
]
#: These need up to 16 GiB each, and take turns on a card that cannot hold them all.
LARGE_PARTS, LARGE_CARD_GIB = ("kernels", "warm-prototype", "warm-8.9b", "warm-190m", "warm-peers"), 75
#: In all, on a large card with 16 CPU cores. Fewer cores compile more slowly, and get more time.
GPU_SECONDS = 540
#: Prints the first GPU's GiB, or 0 if there is none. GPUs that PyTorch cannot use must not pass for none.
PROBE = """
import sys, torch
from ncp.errors import InputError
from ncp.train.distributed.node import usable_gpus
try:
    print(usable_gpus() and torch.cuda.get_device_properties().total_memory / 2**30)
except InputError as error:
    sys.exit(f"error: {error}")
"""
#: A row is [part, what, result, verdict]; the verdicts are ok, missed (a target), measured (it has none here),
#: skipped and FAILED.
Row = list[str]


def run_part(name: str, command: Sequence[str], seconds: float, logs: Path, environment: dict[str, str]) -> list[Row]:
    """The part appends its rows to the file named last on its command line, so those before a crash are kept."""
    if seconds < 1:
        return [[name, "", "no time was left", "skipped"]]
    log, rows_file = logs / f"{name}.log", logs / f"{name}.jsonl"
    rows_file.write_text("")
    started = time.monotonic()
    with log.open("w") as output:
        part = subprocess.Popen([*command, str(rows_file)], stdout=output, stderr=output, env=environment)
        try:
            failure = part.wait(seconds) and f"exit status {part.returncode}"
        except subprocess.TimeoutExpired:
            failure = f"not done in {seconds:.0f} s"
            part.send_signal(signal.SIGINT)  # which lets it stop its own ranks, and shows where it was
            try:
                part.wait(5)
            except subprocess.TimeoutExpired:
                part.kill()
                part.wait()
    rows = [[name, *json.loads(line)] for line in rows_file.read_text().splitlines()]
    print(f"{name}: {failure or f'done in {time.monotonic() - started:.0f} s'}", file=sys.stderr, flush=True)
    return [*rows, [name, "", f"{failure}; see {log}", "FAILED"]] if failure else rows


def table(rows: list[Row]) -> str:
    rows = [["part", "what", "result", "verdict"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[name for stage in STAGES for name in stage])
    parser.add_argument("--logs", type=Path, default=HERE.parent / "build/gpu-check")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    started, rows = time.monotonic(), []
    cores = os.cpu_count() or 1

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "ncp").symlink_to(HERE.parent)  # so that this checkout need not be installed
        paths = os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(cores, 4)))  # for each of many parts
        probe = subprocess.run([sys.executable, "-c", PROBE], stdout=subprocess.PIPE, env=environment)
        if probe.returncode:
            sys.exit(probe.returncode)
        gib = float(probe.stdout)
        large_turns = Semaphore(len(LARGE_PARTS) if gib >= LARGE_CARD_GIB else 1)
        patience = max(16 / cores, 1 if gib >= LARGE_CARD_GIB else 2)

        def run(name: str, limit: int) -> list[Row]:
            with large_turns if name in LARGE_PARTS else nullcontext():
                left = patience * GPU_SECONDS - (time.monotonic() - started)
                command = [sys.executable, str(HERE / "gpu_parts.py"), name]
                return run_part(name, command, min(patience * limit, left), options.logs, environment)

        for stage in STAGES:
            chosen = {name: limit for name, limit in stage.items() if name in (options.only or stage)}
            with ThreadPoolExecutor(cores) as pool:
                rows += [row for found in pool.map(run, chosen, chosen.values()) for row in found]

    summary = f"{table(rows)}\n\n{time.monotonic() - started:.0f} s. Each part's log is in {options.logs}.\n"
    (options.logs / "table.md").write_text(summary)
    print(summary, end="")
    sys.exit(any(row[-1] == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
