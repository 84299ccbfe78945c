"""The processes of a job: their devices, their mesh, and how they agree on things."""

import math
import os
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ...errors import InputError
from ...model.context_parallel import Piece
from ...settings import require
from .node import allow_sockets, keep_compiler_caches_local, usable_gpus, use_expandable_segments
from .watchdog import Watchdog

T = TypeVar("T")
#: The time-out of gloo. The watchdog has the real one, as it can tell a slow rank from a hung one.
NEVER = timedelta(days=7)


class Ranks:
    """Decisions travel between the hosts over gloo, so that agreeing never waits for a GPU."""

    def __init__(
        self,
        device: torch.device,
        shard_size: int | str | None,
        timeout: timedelta | None = None,
        watchdog: Watchdog | None = None,
    ) -> None:
        """A `shard_size` of `auto` means a node's GPUs or all CPU ranks, until `shard_over` says otherwise."""
        self.device, self.watchdog, self._timeout = device, watchdog or Watchdog(), timeout
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.watchdog.groups.append(dist.group.WORLD)
        self.hosts = self.new_host_group()
        #: Ranks on each node. If the nodes differ, it is the largest number that divides them all.
        self.node_size = self._count_node()
        if shard_size == "auto":
            shard_size = self.node_size if device.type == "cuda" else None
        self.shards = 0
        self.shard_over(min(int(shard_size or self.world), self.world))
        #: This rank's part of each row, if not all of it, and the process group of the ranks that share the row.
        self.piece: Piece | None = None
        self.context_group: Any = None

    def _count_node(self) -> int:
        names = self.gather(socket.gethostname())
        here = int(os.environ.get("LOCAL_WORLD_SIZE") or names.count(names[self.rank]))
        return math.gcd(self.world, *self.gather(here))

    def shard_over(self, shards: int) -> None:
        """Arrange the ranks in groups of `shards` neighbours, each of which holds one replica of the model."""
        if shards == self.shards:
            return
        require(self.world % shards == 0, f"train.shard_size ({shards}) must divide the number of ranks ({self.world})")
        self.shards, self.replicas = shards, self.world // shards
        self.replica, self.shard = divmod(self.rank, shards)
        # Even with one replica: FSDP then adds up micro-batches a unit at a time, and otherwise a tensor at a time.
        self.mesh = init_device_mesh(self.device.type, (self.replicas, shards), mesh_dim_names=("replica", "shard"))
        self.shard_group = self.mesh.get_group("shard")
        for group in self.mesh.get_all_groups():
            if self._timeout is not None and group is not dist.group.WORLD:  # a mesh's groups do not inherit it
                group.set_timeout(self._timeout)
        self.watchdog.groups += self.mesh.get_all_groups()

    def destroy_mesh(self) -> None:
        """Give back NCCL's buffers for the mesh's groups. All ranks must call it, and then `shard_over`."""
        for group in self.mesh.get_all_groups():
            if group is not dist.group.WORLD:
                self.watchdog.groups = [each for each in self.watchdog.groups if each is not group]
                dist.destroy_process_group(group)
        self.shards = 0

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share_rows(self, degree: int) -> None:
        """So many neighbouring ranks, which a launcher puts on one node, work on the same rows from now on."""
        if degree > 1:
            self.context_group = dist.new_subgroups(degree, timeout=self._timeout)[0]
            self.watchdog.groups.append(self.context_group)
            self.piece = Piece(self.rank % degree, degree, self.context_group.group_name)

    @property
    def data_share(self) -> tuple[int, int]:
        """Which share of a batch's rows this rank reads, and of how many."""
        degree = self.piece.degree if self.piece else 1
        return self.rank // degree, self.world // degree

    @property
    def counts_rows(self) -> bool:
        """Of the ranks that share rows, the first speaks for all."""
        return self.piece is None or self.piece.number == 0

    def new_host_group(self) -> Any:
        group = dist.new_group(backend="fake" if dist.get_backend() == "fake" else "gloo", timeout=NEVER)
        self.watchdog.groups.append(group)
        return group

    def start_total(self, *values: float) -> Callable[[], list[float]]:
        """Starts to sum over all ranks. The function returned gives the sums, and waits only if they are late."""
        summed = torch.tensor(values, dtype=torch.float64)
        work = dist.all_reduce(summed, group=self.hosts, async_op=True) if self.world > 1 else None

        def result() -> list[float]:
            if work is not None:
                work.wait()
            return summed.tolist()

        return result

    def total(self, *values: float) -> list[float]:
        return self.start_total(*values)()

    def gather(self, value: T, group: Any = None) -> list[T]:
        values: list[Any] = [None] * self.world
        dist.all_gather_object(values, value, group=group or self.hosts)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Bad input or a failed file operation on any rank ends the block in the same error on all."""
        failure = cause = None  # the cause keeps its traceback, which does not travel between ranks
        try:
            yield
        except (InputError, OSError) as error:
            failure, cause = error if isinstance(error, InputError) else InputError(str(error)), error
        if self.total(failure is not None)[0]:
            shared = next(each for each in self.gather(failure) if each is not None)
            shared.reported_elsewhere, shared.__context__ = not self.is_leader, cause
            raise shared

    def from_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank alone, and gives every rank its result."""
        with self.together():
            result: list[Any] = [work() if self.is_leader else None]
        if self.world > 1:
            dist.broadcast_object_list(result, src=0, group=self.hosts)
        return result[0]


def _device() -> torch.device:
    host = socket.gethostname()
    if not usable_gpus():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device()), torch.cuda.device_count()
    require(index < count, f"launch.nproc is more than the {count} GPUs of {host}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _meet(rank: int, world: int, patience: timedelta) -> dist.Store:
    """Returns a part of the job's store that no earlier attempt has used.

    torchrun's store outlives its workers, and its count of restarts differs between nodes. So the first rank
    makes up a name, and tells it to whoever says hello.
    """
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, is_master=serves, timeout=patience, wait_for_workers=False, multi_tenant=True)
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", name)
        try:
            name = store.get(f"welcome/{name}").decode()
        except dist.DistStoreError:
            raise InputError(f"rank 0 did not join the job in {patience}") from None
        store.set(f"{name}/here/{rank}", "")
    else:
        missing, deadline = list(range(1, world)), time.monotonic() + patience.total_seconds()
        while missing := [other for other in missing if not store.check([f"{name}/here/{other}"])]:
            require(time.monotonic() < deadline, f"rank(s) {missing} did not join the job in {patience}")
            for other in missing:
                if store.check([f"hello/{other}"]):
                    store.set(f"welcome/{store.get(f'hello/{other}').decode()}", name)
            time.sleep(0.02)
    return dist.PrefixStore(name, store)


def _callers_store(device: torch.device) -> dist.Store:
    """Return a part of the store of the calling program's process group that no earlier run has used."""
    require(
        device.type == "cpu" or "nccl" in dist.get_backend_config(),
        f"this program's process group uses {dist.get_backend()}, and training on GPUs needs nccl",
    )
    store = dist.distributed_c10d._get_default_store()
    return dist.PrefixStore(f"ncp/run-{store.add(f'ncp/runs-of-rank-{dist.get_rank()}', 1)}", store)


@contextmanager
def join_ranks(shard_size: int | str | None = None, timeout_minutes: float = 30) -> Iterator[Ranks]:
    """Join the job, which is the first of these that exists.

    It is the calling program's process group, which stays open afterwards; the ranks that torchrun describes in the
    environment; or this process alone.
    """
    device, watchdog, is_borrowed = _device(), Watchdog(timeout_minutes), dist.is_initialized()
    if is_borrowed:
        rank, world = dist.get_rank(), dist.get_world_size()
    else:
        rank, world = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "RANK" in os.environ else (0, 1)
    allow_sockets(world)
    if device.type == "cuda":
        keep_compiler_caches_local()
        use_expandable_segments(device)
    # Should the watchdog fail, NCCL ends the job. Ranks wait in it for no longer than another takes to compile.
    timeout = timedelta(minutes=2 * watchdog.slow_minutes) if device.type == "cuda" else NEVER
    if world == 1:
        store: dist.Store = dist.HashStore()
    else:
        store = _callers_store(device) if is_borrowed else _meet(rank, world, timedelta(minutes=watchdog.slow_minutes))
    options: dict[str, Any] = {"backend": "nccl", "device_id": device} if device.type == "cuda" else {"backend": "gloo"}

    def leave() -> None:
        if not is_borrowed:
            dist.destroy_process_group()
            return
        for group in dict.fromkeys(watchdog.groups):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)

    try:
        with watchdog.watching(store, rank, world):
            if not is_borrowed:
                hook = sys.excepthook  # PyTorch wraps it anew for each process group.
                dist.init_process_group(store=store, rank=rank, world_size=world, timeout=timeout, **options)
                sys.excepthook = hook
            ranks = Ranks(device, shard_size, timeout, watchdog)
            yield ranks
            watchdog.enter("the end", slow=True)
            ranks.total(0)  # the first rank has more to close, and launchers hurry the rest once one has left
        ranks.total(0)  # it may serve the store, which every watchdog has now let go of
    except BaseException as error:
        # With a peer dead, NCCL's teardown can wait for ever.
        if dist.is_initialized() and (world == 1 or isinstance(error, InputError)):
            leave()
        raise
    leave()
