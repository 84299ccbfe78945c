"""Slurm's options: how they are written, what they ask for, and the variables that stand for them."""

import re
from collections.abc import Iterable

from ...errors import InputError
from ...settings import require

#: Values by long name, as in {"--mem": "0", "--exclusive": None}.
Options = dict[str, str | None]

_LONG_NAMES = {
    **{"-A": "--account", "-a": "--array", "-C": "--constraint", "-c": "--cpus-per-task", "-D": "--chdir"},
    **{"-e": "--error", "-G": "--gpus", "-i": "--input", "-J": "--job-name", "-k": "--no-kill", "-M": "--clusters"},
    **{"-m": "--distribution", "-N": "--nodes", "-n": "--ntasks", "-O": "--overcommit", "-o": "--output"},
    **{"-p": "--partition", "-Q": "--quiet", "-q": "--qos", "-S": "--core-spec", "-s": "--oversubscribe"},
    **{"-t": "--time", "-W": "--wait", "--tasks-per-node": "--ntasks-per-node", "--cluster": "--clusters"},
}
GPU_OPTIONS = ("--gpus-per-node", "--gres", "--gpus")
#: What the number of ranks and of their threads is worked out from.
SIZE_OPTIONS = ("--nodes", "--ntasks", "--ntasks-per-node", "--cpus-per-task", "--cpus-per-gpu", *GPU_OPTIONS)
#: These hide GPUs from ranks, which then cannot reach each other directly.
BINDING_OPTIONS = ("--gpus-per-task", "--gpu-bind", "--ntasks-per-gpu", "--tres-per-task", "--tres-bind")
#: Options of sbatch that cannot work, and why.
UNUSABLE = {
    "--array": "a run has one job; `ncp sweep` submits several runs",
    "--gpus-per-socket": "the ranks are counted by node; use --gpus-per-node",
    "--wrap": "the job has a script of its own",
    **dict.fromkeys(["--quiet", "--test-only", "--wait"], "sbatch must answer at once with the job's id"),
}
#: Each group says one thing in several ways.
_RIVALS = (
    {"--cpus-per-task", "--cpus-per-gpu"},
    {"--mem", "--mem-per-cpu", "--mem-per-gpu"},
    {"--requeue", "--no-requeue"},
    {"--exclusive", "--oversubscribe"},
    {"--hint", "--threads-per-core", "--ntasks-per-core"},
    {"--output", "--error"},
)
_KNOWN = {*_LONG_NAMES.values(), *SIZE_OPTIONS, *BINDING_OPTIONS, *UNUSABLE, "--signal", "--open-mode"}.union(*_RIVALS)
_ODD_VARIABLES = {
    "--array": ["SBATCH_ARRAY_INX"],
    "--clusters": ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"],
    "--hint": ["SBATCH_HINT", "SLURM_HINT"],
    "--mem": ["SBATCH_MEM_PER_NODE"],
    "--switches": ["SBATCH_REQ_SWITCH", "SBATCH_WAIT4SWITCH"],
    "--time": ["SBATCH_TIMELIMIT"],
}


def parse(entries: list[str], key: str) -> Options:
    """Reads -c8, -c 8, --cpus-per-task 8, --cpus-per-task=8 and abbreviations. Of two values the last holds."""
    options: Options = {}
    for entry in entries:
        match = re.fullmatch(r"(--\w[\w-]*(?![^= ])|-[A-Za-z])(?:=(.*)| *([^ -].*))?", entry.strip(" "), re.DOTALL)
        if not match:
            raise InputError(f"{key} takes one option in each entry, like --mem=0, not {entry!r}")
        name = _LONG_NAMES.get(match[1], match[1])
        if name not in _KNOWN and len(longer := [each for each in _KNOWN if each.startswith(name)]) == 1:
            name = longer[0]
        options[name] = match[3] if match[2] is None else match[2]
    return options


def word(name: str, value: str | None) -> str:
    return name if value is None else f"{name}{'=' if name.startswith('--') else ''}{value}"


def number(options: Options, name: str) -> int | None:
    if name not in options:
        return None
    # Of a range of nodes, only the least is certain.
    match = re.fullmatch(r"([1-9]\d*)" + (r"(?:-\d+)?" if name == "--nodes" else ""), options[name] or "")
    if not match:
        raise InputError(f"launch.options: {name} takes a number above 0, not {options[name] or ''!r}")
    return int(match[1])


def share(total: int, parts: int, name: str) -> int:
    require(total % parts == 0, f"launch.options: {name}={total} does not give every node the same number")
    return total // parts


def gpu_requests(options: Options, name: str) -> list[tuple[str, str, int]]:
    """The text, kind and number of each request for GPUs in one of GPU_OPTIONS."""
    requests = []
    for text in (options[name] or "").split(",") if name in options else []:
        if name == "--gres":
            if not re.match(r"(gres[:/])?gpu(:|$)", text):
                continue
            match = re.fullmatch(r"(?:gres[:/])?gpu(?::(?!\d+$)([^:]+))?(?::(\d+))?", text)
        else:
            match = re.fullmatch(r"(?:([^:]+):)?(\d+)", text)
        if not match:
            raise InputError(f"launch.options: {name} takes a number of GPUs, after their kind if any, not {text!r}")
        requests.append((text, match[1] or "", int(match[2] or 1)))
    return requests


def seconds(time: str, key: str) -> int:
    """0 means no limit."""
    if time.lower() in ("unlimited", "infinite", "-1"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        raise InputError(f"{key} is {time!r}, not MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def overruled_variables(names: Iterable[str]) -> list[str]:
    """sbatch lets variables beat a script. These would beat or clash with the options named, or with any job."""
    overruled = {*names, *SIZE_OPTIONS, *BINDING_OPTIONS, *UNUSABLE, "--signal"}
    overruled = overruled.union(*(group for group in _RIVALS if group & overruled))
    variables = (_ODD_VARIABLES.get(name, ["SBATCH_" + name[2:].upper().replace("-", "_")]) for name in overruled)
    return sorted(each for group in variables for each in group if each != "SBATCH_")
