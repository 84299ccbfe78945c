"""Which failed reads are tried again, and when."""

import random
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, time
from typing import TypeVar

from ...errors import InputError
from ..config import is_remote
from ..prefetch import pause

Result = TypeVar("Result")

#: A run that has not started should fail soon. One under way sits out ten minutes: two of the Hub's windows.
ATTEMPTS_AT_START = 5
ATTEMPTS_UNDER_WAY = 27
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 30.0
#: The most that one read waits, in all, because its host said to.
LONGEST_WAIT_SECONDS = 900.0

#: When each host that asked us to wait may be asked again.
_held_until: dict[str, float] = {}
#: Keeps hundreds of ranks, though seeded alike, from coming back at the same instant.
_jitter = random.SystemRandom().uniform


class MissingFile(InputError):
    """The file is absent, or a server hides whether it is."""


class Forbidden(MissingFile):
    """A lasting 403, which hosts send both for files that they lack and to throttle."""


class HttpError(OSError):
    def __init__(self, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status} {reason}")
        self.status_code, self.headers = status, headers


def host_of(path: str) -> str:
    return "/".join(path.split("/")[:3])


def retry(path: str, action: Callable[[], Result], attempts: int, exists: bool = False) -> Result:
    """`attempts` gives way to the long patience when the host throttles, as a 403 for a file that `exists` does."""
    host, tried, waited = host_of(path), 0, 0.0
    while True:
        if (held := _held_until.get(host, 0.0) - monotonic()) > 0 and not pause(held + _jitter(0, min(held / 4, 5))):
            raise InputError(f"{path} is no longer wanted")
        try:
            return action()
        except InputError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFile(f"{path} does not exist") from None
        except IsADirectoryError:
            raise InputError(f"{path} is a folder, not a file") from None
        except Exception as error:  # Each store's client has its own family of passing errors.
            cause = str(error) or type(error).__name__
            if isinstance(error, PermissionError) and not is_remote(path):
                raise InputError(f"cannot read {path}: {error.strerror or cause}") from None
            reply = getattr(error, "response", error)  # The Hub's client keeps the reply there.
            status = 403 if isinstance(error, PermissionError) else getattr(reply, "status_code", None)
            if status == 401:
                raise MissingFile(f"cannot read {path}: {cause}") from None
            if status and (told := _told_wait(status, getattr(reply, "headers", {}))):
                waited += told
                if waited > LONGEST_WAIT_SECONDS:
                    raise InputError(f"cannot read {path}: {cause}, with {waited:,.0f} s to wait in all") from None
                _held_until[host] = max(_held_until.get(host, 0.0), monotonic() + told)
                continue
            if status == 429 or (status == 403 and exists):
                attempts = ATTEMPTS_UNDER_WAY
            tried += 1
            seconds = min(FIRST_PAUSE_SECONDS * 2 ** (tried - 1), LONGEST_PAUSE_SECONDS)
            if tried >= attempts or not pause(seconds * _jitter(0.75, 1.25)):
                kind = Forbidden if status == 403 and not exists else InputError
                raise kind(f"cannot read {path} (tried {tried} times): {cause}") from None


def _told_wait(status: int, headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply asks us to wait, if it does."""
    after = headers.get("Retry-After", "").strip()
    # The Hub states its quota in every reply: the requests that remain, and the seconds until it is renewed.
    quota = re.search(r"\br=(\d+)\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    seconds = 0.0
    if re.fullmatch(r"\d+(\.\d+)?", after):
        seconds = float(after)
    elif after:
        with suppress(ValueError):
            now = parsedate_to_datetime(headers["Date"]).timestamp() if "Date" in headers else time()
            seconds = parsedate_to_datetime(after).timestamp() - now
    elif quota and (status == 429 or quota[1] == "0"):
        seconds = float(quota[2])
    return max(seconds, 1.0) if seconds > 0 else None
