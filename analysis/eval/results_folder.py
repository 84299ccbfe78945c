"""The folder that an evaluation writes to. One evaluation has it at a time, and finished results are never replaced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...files import write_whole, writing
from ...locking import FolderLock
from ...settings import require

LOCK = "eval"
#: Until an evaluation is finished, this file identifies its model and options, so that only it may go on there.
UNFINISHED = ".unfinished"
_BOOKKEEPING = {f"{LOCK}.lock", f"{LOCK}.lease", UNFINISHED, f".{UNFINISHED}.partial"}


def check_is_free(folder: Path, identity: str) -> None:
    """Refuse a folder that holds anything but the unfinished results of the evaluation with this identity."""
    if not folder.exists():
        return
    with suppress(OSError):
        if (folder / UNFINISHED).read_bytes() == identity.encode():
            return
    require(
        folder.is_dir() and all(each.name in _BOOKKEEPING for each in folder.iterdir()),
        f"{folder} exists and is not an empty folder; an evaluation overwrites nothing",
    )


@contextmanager
def claiming(folder: Path, identity: str) -> Iterator[None]:
    """Keep other evaluations out of a folder during the block. If the block ends normally, only results stay in it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    lock = FolderLock(folder, LOCK)
    lock.acquire()
    with ExitStack() as stack:
        stack.callback(lock.release)
        stack.callback((folder / f"{LOCK}.lock").unlink, missing_ok=True)  # The lease still keeps others out.
        check_is_free(folder, identity)  # Another evaluation may have run since the first check.
        write_whole(folder / UNFINISHED, identity)
        try:
            yield
        except BaseException:
            if all(each.name in _BOOKKEEPING for each in folder.iterdir()):
                (folder / UNFINISHED).unlink()
            raise
        (folder / UNFINISHED).unlink()
