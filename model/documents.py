"""Rows of several documents, each of which has the logits that it has alone."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.attention import attention
from ..kernels.pool import whole_chunks
from ..kernels.varlen import Documents
from ..settings import require
from .block import Attend
from .concepts import Signals
from .sequence import WholeRows


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host, which does not wait for the copy."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class PackedRows(WholeRows):
    """Each run of real tokens is a document, and starts on a chunk's border. `real` [B, T] is on the host.

    So padding follows each document but a row's last. It counts as part of that document, whose tokens never see it.
    The chunk that holds it is no concept, and reads as the zeros that the next document's first positions need.
    """

    def __init__(self, real: Tensor, device: torch.device) -> None:
        self._real, self._begins = real, real & ~F.pad(real, (1, 0))[:, :-1]
        self._begins[:, :1] = True
        self._locate(self._begins, device)

    def _locate(self, begins: Tensor, device: torch.device) -> None:
        starts = F.pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0]
        lengths = starts.diff()
        positions = torch.arange(begins.numel()) - starts[:-1].repeat_interleave(lengths)
        self.positions = sent(positions.view(begins.shape), device)
        self.documents = Documents.at(sent(starts.int(), device), max(lengths.tolist(), default=0))

    def attend(self, layer: int) -> Attend:
        return partial(attention, documents=self.documents)

    def of_concepts(self, chunk: int) -> WholeRows:
        begins = whole_chunks(self._begins, chunk)
        require(not begins[:, :, 1:].any(), f"each document of a row must start at a multiple of the chunk, {chunk}")
        rows = object.__new__(PackedRows)
        rows._locate(begins[:, :, 0], self.positions.device)
        return rows

    def holds_padding(self, chunk: int) -> Tensor:
        return sent(~whole_chunks(self._real, chunk).all(2, keepdim=True), self.positions.device)

    def as_read(self, signals: Signals) -> Signals:
        forecast, *raw = torch.stack([signals.forecast, *signals.raw]).masked_fill(self.holds_padding(signals.rate), 0)
        return Signals(forecast, raw, signals.rate)
