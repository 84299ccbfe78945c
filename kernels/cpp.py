"""Builds a C++ file for this very CPU, once for each user. Where that cannot be done, callers use PyTorch."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

#: With OpenMP by its usual name, the library shares the threads of the copy that PyTorch has loaded.
FLAGS = ("-std=c++17", "-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-fPIC", "-shared")


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def build(source: Path) -> ctypes.CDLL | None:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ncp")
    try:
        # The compiler's macros name its version and the CPU's instructions: nodes that share a home may differ in both.
        macros = _run(*compiler(), *FLAGS, "-dM", "-E", "-x", "c++", os.devnull)
        identity = hashlib.sha256(b"".join([*sorted(macros.splitlines()), source.read_bytes(), repr(FLAGS).encode()]))
        library = folder / f"{source.stem}-{identity.hexdigest()[:16]}.so"
        if not library.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # several ranks may be building it
                _run(*compiler(), *FLAGS, str(source), "-o", f"{scratch}/built.so")
                Path(scratch, "built.so").replace(library)
        return ctypes.CDLL(str(library))
    except (OSError, subprocess.CalledProcessError):
        return None


def _run(*command: str) -> bytes:
    return subprocess.run(command, capture_output=True, check=True).stdout
