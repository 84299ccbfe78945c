"""One file of token ids: how it is laid out, and the checks that keep it from being misread."""

import hashlib
import io
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError
from ..config import is_remote
from ..remote.retry import ATTEMPTS_UNDER_WAY, MissingFile
from ..remote.storage import read_range

#: Bytes from each end of a shard that are checked and fingerprinted before training.
SAMPLE_BYTES = 8192
#: So many zero bytes in a row are a hole, as a broken download leaves. Shards made elsewhere may pad rows with 0.
HOLE_BYTES = 4096
PADDED_HOLE_BYTES = 128 << 10
#: A local shard is also looked at for holes where it divides into this many parts.
HOLE_PROBES = 8

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LARGEST_VOCABULARY = 300_000
_TEXT_BYTES = bytes(range(32, 127)) + b"\t\r\n"


@dataclass(frozen=True)
class Shard:
    path: str
    dtype: np.dtype
    #: Bytes in the file, and bytes before its first id.
    size: int
    offset: int
    ends_digest: str
    last_id: int
    hole_bytes: int
    #: A digest of every id. Only the shards of a small corpus are read through for it.
    whole_digest: str | None = None

    @property
    def fingerprint(self) -> str:
        return self.whole_digest or self.ends_digest

    @property
    def content_id(self) -> str:
        """Identifies the file from one run to the next, whatever other files it is read with."""
        return self.ends_digest[:16]

    def to_list(self) -> list[Any]:
        """All but the path, as JSON can hold it."""
        return [self.dtype.str, self.size, self.offset, self.ends_digest, self.last_id, self.hole_bytes]

    @classmethod
    def from_list(cls, path: str, values: list[Any]) -> "Shard":
        return cls(path, np.dtype(values[0]), *values[1:])

    @property
    def tokens(self) -> int:
        return (self.size - self.offset) // self.dtype.itemsize

    def read(self, start: int, count: int, vocab_size: int) -> np.ndarray:
        position = self.offset + start * self.dtype.itemsize
        content = self._bytes(position, count * self.dtype.itemsize)
        self.check_for_hole(content, position)
        ids = np.frombuffer(content, self.dtype)
        _check_vocabulary(self.path, ids, start, vocab_size)
        return ids

    def read_through(self, vocab_size: int) -> str:
        """Check every id, and return a fingerprint of them all."""
        return hashlib.sha256(self.read(0, self.tokens, vocab_size).astype("<u4").data).hexdigest()

    def check_for_hole(self, content: bytes, position: int) -> None:
        """Refuse a hole within these bytes of the file or, if they are all zero, around them."""
        zeros = len(content) - int(np.count_nonzero(np.frombuffer(content, np.uint8)))
        if zeros == len(content) < self.hole_bytes:
            position = max(self.offset, position - self.hole_bytes)
            content = self._bytes(position, zeros + 2 * self.hole_bytes)
        elif zeros < self.hole_bytes:
            return
        if (found := content.find(bytes(self.hole_bytes))) >= 0:
            raise InputError(
                f"{self.path} is damaged: it has {self.hole_bytes:,} or more zero bytes in a row at byte "
                f"{position + found:,}, as a broken download or copy leaves. Fetch or make it again"
            )

    def _bytes(self, position: int, length: int) -> bytes:
        return read_range(self.path, position, length, self.size, ATTEMPTS_UNDER_WAY)[0]


def open_shard(path: str, raw_dtype: str, vocab_size: int, is_certain: bool = False) -> Shard:
    """Look at both ends of a file.

    Unless `raw_dtype` is certain, it yields to a NumPy header or an `.idx`, and is tested against the ids.
    """
    head, size = read_range(path, 0, SAMPLE_BYTES)
    dtype = np.dtype(raw_dtype).newbyteorder("<")
    stated: np.dtype | None = None
    offset = row_bytes = 0
    if is_certain:
        stated = dtype
    elif head.startswith(b"\x93NUMPY"):
        stated, offset, row_bytes = _numpy_layout(path, head, size)
    elif path.endswith(".bin"):
        stated = _megatron_dtype(path, size)
    dtype = dtype if stated is None else stated
    if size == offset:
        raise InputError(f"{path} is empty")
    if stated is None and b" " in head and b"\n" in head and not head.translate(None, _TEXT_BYTES):
        raise InputError(f"{path} holds text, not token ids: it starts with {head[:40].decode()!r}")
    if (size - offset) % dtype.itemsize:
        raise InputError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype.name} ids: "
            "it is cut short, or data.dtype is wrong"
        )

    tail = head if size <= SAMPLE_BYTES else read_range(path, size - SAMPLE_BYTES, SAMPLE_BYTES, size)[0]
    tokens = (size - offset) // dtype.itemsize
    first = np.frombuffer(head, dtype, (len(head) - offset) // dtype.itemsize, offset)
    last = np.frombuffer(tail[offset - size :], dtype)
    if stated is None:
        _check_width(path, first, vocab_size)
    _check_vocabulary(path, first, 0, vocab_size)
    _check_vocabulary(path, last, tokens - len(last), vocab_size)
    fingerprint = hashlib.sha256(f"{dtype.str} {size}".encode() + head + tail).hexdigest()
    # Padding fills neither a whole row nor a whole file.
    hole_bytes = HOLE_BYTES if is_certain else max(HOLE_BYTES, min(max(PADDED_HOLE_BYTES, row_bytes), size - offset))
    shard = Shard(path, dtype, size, offset, fingerprint, int(last[-1]), hole_bytes)
    shard.check_for_hole(first.tobytes(), offset)
    shard.check_for_hole(last.tobytes(), size - last.nbytes)
    if not is_remote(path) and size > HOLE_PROBES * SAMPLE_BYTES:
        for position in (size * part // HOLE_PROBES for part in range(1, HOLE_PROBES)):
            shard.check_for_hole(read_range(path, position, HOLE_BYTES, size)[0], position)
    return shard


def _numpy_layout(path: str, head: bytes, size: int) -> tuple[np.dtype, int, int]:
    """The type, the bytes of the header, and the bytes of a row if there are rows."""
    header = io.BytesIO(head)
    try:
        major, _ = np.lib.format.read_magic(header)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read_header(header)
    except Exception as error:  # The header is Python source, and NumPy lets its parser's errors through.
        raise InputError(f"{path} has a damaged NumPy header: {error}") from None
    if dtype.kind not in "iu":
        raise InputError(f"{path} holds {dtype} values, not whole-number token ids")
    if by_column and len(shape) > 1:
        raise InputError(f"{path} is stored column by column; save np.ascontiguousarray(ids)")
    expected = header.tell() + int(np.prod(shape)) * dtype.itemsize
    if size != expected:
        raise InputError(f"{path} has {size:,} bytes, but its NumPy header calls for {expected:,}")
    return dtype, header.tell(), shape[-1] * dtype.itemsize if len(shape) > 1 else 0


def _megatron_dtype(path: str, size: int) -> np.dtype | None:
    """The type that the index beside a `.bin` states; None if it has no index."""
    index = path.removesuffix(".bin") + ".idx"
    try:
        header, index_size = read_range(index, 0, _MEGATRON_HEADER.size)
    except MissingFile:
        return None
    if len(header) < _MEGATRON_HEADER.size or not header.startswith(b"MMIDIDX\0\0"):
        raise InputError(f"{index} is not a Megatron index")
    _, version, code, sequences, _ = _MEGATRON_HEADER.unpack(header)
    if version != 1 or code not in _MEGATRON_DTYPES:
        raise InputError(f"{index} has version {version} and type code {code}; only version 1 integers are read")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths_end = _MEGATRON_HEADER.size + 4 * sequences
    offsets_end = lengths_end + 8 * sequences
    if index_size < offsets_end:
        raise InputError(f"{index} is cut short")
    last_length = int.from_bytes(read_range(index, lengths_end - 4, 4)[0], "little")
    last_offset = int.from_bytes(read_range(index, offsets_end - 8, 8)[0], "little")
    expected = last_offset + last_length * dtype.itemsize if sequences else 0
    if size != expected:
        raise InputError(f"{path} has {size:,} bytes, but {index} calls for {expected:,}")
    return dtype


def _check_width(path: str, ids: np.ndarray, vocab_size: int) -> None:
    """Refuse a headerless file whose ids are evidently narrower or wider than the type it is read with."""
    bits = 8 * ids.itemsize
    if bits < 64 and _are_halves(ids):
        wider = "uint64" if bits == 32 or _are_halves(ids[: len(ids) // 2 * 2].view("<u4")) else "uint32"
        raise InputError(
            f"{path} is read as {ids.dtype.name}, but every second value is next to 0, "
            f"as when it holds {wider} ids: set data.dtype={wider}"
        )
    if np.mean((ids >= vocab_size) | (ids < 0)) > 0.5:
        for narrower in ("uint32", "uint16"):
            if np.dtype(narrower).itemsize < ids.itemsize and ids.view(narrower).max() < vocab_size:
                raise InputError(
                    f"{path} is read as {ids.dtype.name}, which gives ids beyond the vocabulary of "
                    f"{vocab_size:,}; they fit if it holds {narrower} ids: set data.dtype={narrower}"
                )


def _are_halves(values: np.ndarray) -> bool:
    """Whether these alternate as the low and high halves of ids do."""
    low, high = values[0::2], values[1::2]
    if len(high) < 16 or np.count_nonzero(low) < len(low) / 4:
        return False
    # A looser bound would take a table of numbers for halves: a comma is often id 11.
    largest_half = _LARGEST_VOCABULARY >> 8 * values.itemsize
    return bool(high.max() == 0 or (high.max() <= largest_half and low.max() > 255))


def _check_vocabulary(path: str, ids: np.ndarray, start: int, vocab_size: int) -> None:
    if len(ids) and (int(ids.max()) >= vocab_size or (ids.dtype.kind == "i" and ids.min() < 0)):
        place = int(np.argmax((ids >= vocab_size) | (ids < 0)))
        raise InputError(
            f"{path} has id {ids[place]} at token {start + place:,}, beyond the vocabulary of "
            f"{vocab_size:,}: check model.vocab_size and data.dtype"
        )
