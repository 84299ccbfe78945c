"""One range request to a web server, the Hugging Face Hub among them."""

import os
import re
from typing import Any
from urllib.parse import quote, unquote

from ...errors import InputError
from .retry import HttpError

TIMEOUT_SECONDS = 30.0
#: How far into a reply we read to find our bytes, when the server sends the whole file.
MAX_SKIPPED_BYTES = 16 << 20

_HUB = "https://huggingface.co"
_HUB_PATH = re.compile(
    r"hf://(?:models/)?((?:datasets/|spaces/|buckets/)?+[^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/(.+)"
)


def fetch_range(filesystem: Any, path: str, start: int, length: int) -> tuple[bytes, int]:
    """Bytes of a web or `hf://` address, and its size. `filesystem` is fsspec's for HTTP."""
    from fsspec.asyn import sync

    url = _hub_address(path) if path.startswith("hf://") else path
    return sync(filesystem.loop, _request_range, filesystem, url, start, length, _token() if _is_at_hub(url) else None)


def _token() -> str | None:
    from huggingface_hub import constants, get_token

    return None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or _HUB).rstrip("/")


def _is_at_hub(url: str) -> bool:
    return url.startswith((f"{_HUB}/", f"{_endpoint()}/"))


def _hub_address(path: str) -> str:
    """The Hub's own client would spend a request of the API's small quota on this, for each file on each rank."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise InputError(f"cannot read {path}: HF_HUB_OFFLINE is set")
    if not (parts := _HUB_PATH.fullmatch(path)):
        raise InputError(f"{path} names no file: write hf://datasets/OWNER/NAME/PATH, or NAME@REVISION for NAME")
    repository, revision, file = parts.groups("main")
    at = "" if repository.startswith("buckets/") else quote(unquote(revision), safe="") + "/"
    return f"{_endpoint()}/{repository}/resolve/{at}{quote(file)}"


async def _request_range(filesystem: Any, url: str, start: int, length: int, token: str | None) -> tuple[bytes, int]:
    """fsspec's `cat_file` takes any reply for the range that it asked for, so we make the request."""
    import aiohttp

    async def authorize(request: Any, send: Any) -> Any:
        # Called for each redirect too. A plain header would clash with an entry in .netrc.
        if token and _is_at_hub(str(request.url)):
            request.headers["Authorization"] = f"Bearer {token}"
        return await send(request)

    session = await filesystem.set_session()
    headers = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
    # The overall limit catches a reply that trickles: it allows 100 kB/s.
    timeout = aiohttp.ClientTimeout(
        total=2 * TIMEOUT_SECONDS + length / 1e5, sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS
    )
    async with session.get(url, headers=headers, timeout=timeout, middlewares=[authorize]) as reply:
        if reply.status in (404, 410):
            raise FileNotFoundError(url)
        stated = reply.headers.get("Content-Range", "")
        if reply.status == 416:  # The range starts past the end.
            return b"", int(stated.rpartition("/")[2] or start)
        if reply.status == 206:
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", stated)
            if not span or int(span[1]) != start:
                raise OSError(f"the server was asked for bytes from {start} and sent {stated!r}")
            return await reply.read(), int(span[2])
        if reply.status != 200:
            raise HttpError(reply.status, reply.reason, reply.headers)
        if start > MAX_SKIPPED_BYTES:
            raise OSError("the server ignores range requests; copy the files to a folder")
        if reply.content_length is None or "Content-Encoding" in reply.headers:
            return await _slice_unsized(reply.content, start, length)
        content = await reply.content.readexactly(min(start + length, reply.content_length))
        return content[start:], reply.content_length


async def _slice_unsized(body: Any, start: int, length: int) -> tuple[bytes, int]:
    content = bytearray()
    async for piece in body.iter_any():
        content += piece
        if len(content) > MAX_SKIPPED_BYTES:
            raise OSError("the server ignores range requests and states no size; copy the files to a folder")
    return bytes(content[start : start + length]), len(content)
