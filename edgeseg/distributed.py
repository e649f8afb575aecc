"""Communication between the processes that `torchrun` starts."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from edgeseg.errors import EdgesegError

if TYPE_CHECKING:
    from torch import Tensor

PROCESS_GROUP_TIMEOUT = timedelta(
    hours=2
)  # The other ranks wait this long while rank 0 downloads, calibrates or writes files.

Item = TypeVar("Item")


@dataclass(frozen=True)
class DistributedContext:
    """This process's position in the process group. The default is a single process.

    Every process must call the collective methods in the same order. A single process needs no
    PyTorch.

    Args:
        rank: the index of this process.
        world_size: the number of processes.
    """

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which writes the files and the reports."""
        return self.rank == 0

    def get_shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this process's part of `items`. Shards are not padded to equal lengths."""
        return items[self.rank :: self.world_size]

    def gather_results(self, function: Callable[[], Item]) -> list[Item]:
        """Call `function` in every process, and return all the results in rank order.

        An `EdgesegError` or `OSError` in one process is raised in all, so that none hangs.
        """
        if self.world_size == 1:
            return [function()]
        from torch import distributed

        results: list[Any] = [None] * self.world_size
        distributed.all_gather_object(results, _call_capturing_error(function))
        return list(map(_raise_if_error, results))

    def run_on_rank_zero(self, function: Callable[[], Item]) -> Item:
        """Call `function` on rank 0, and return its result or raise its error in every process.

        The result is broadcast, so the machines need no shared file system.
        """
        if self.world_size == 1:
            return function()
        import torch

        results: list[Any] = [_call_capturing_error(function) if self.is_main_process else None]
        torch.distributed.broadcast_object_list(results, 0, device=torch.device("cpu"))
        return _raise_if_error(results[0])

    def all_reduce_sum(self, tensor: "Tensor") -> "Tensor":
        """Return the sum of `tensor` over all processes. The sum is not differentiable."""
        if self.world_size > 1:
            from torch import distributed

            distributed.all_reduce(tensor := tensor.clone())
        return tensor


def _call_capturing_error(function: Callable[[], Item]) -> Item | Exception:
    try:
        return function()
    except (EdgesegError, OSError) as error:
        return error


def _raise_if_error(result: Item | Exception) -> Item:
    if isinstance(result, Exception):
        raise result
    return result


def get_launch_rank() -> int | None:
    """Return this process's rank if `torchrun` started several processes, and otherwise None."""
    is_launched = "MASTER_ADDR" in os.environ and int(os.getenv("WORLD_SIZE", "1")) > 1
    return int(os.environ["RANK"]) if is_launched and "RANK" in os.environ else None


@contextmanager
def init_distributed() -> Iterator[DistributedContext]:
    """Join the process group inside a `with` block, if `torchrun` started several processes."""
    if get_launch_rank() is None:
        yield DistributedContext()
        return
    import torch
    from torch import distributed

    backend = "gloo"
    if torch.cuda.is_available():
        local_rank, gpu_count = int(os.getenv("LOCAL_RANK", "0")), torch.cuda.device_count()
        if local_rank >= gpu_count:
            raise EdgesegError(
                f"LOCAL_RANK is {local_rank}, but this machine has {gpu_count} GPU(s).",
                "Lower torchrun's --nproc-per-node to that.",
            )
        torch.cuda.set_device(local_rank)
        backend = "cpu:gloo,cuda:nccl"
    owns_process_group = not distributed.is_initialized()
    if owns_process_group:
        distributed.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size())
    finally:
        if owns_process_group:
            distributed.destroy_process_group()
