"""Evenly spaced subsampling of sequences and streams."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")


def sample_evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Return evenly spaced items, in their original order.

    Args:
        items: the sequence to sample.
        count: the number of items to return. A shorter sequence is returned whole.
    """
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


class StreamSubsampler(Generic[Item]):
    """Keeps evenly spaced items of a stream of unknown length, in bounded memory.

    Args:
        count: the minimum number of items to keep, if the stream has that many. `items` always
            holds fewer than twice this number.
    """

    def __init__(self, count: int) -> None:
        self.items: list[Item] = []
        self._target_count, self._seen_count, self._stride = count, 0, 1

    def add_item(self, create_item: Callable[[], Item]) -> None:
        """Advance by one item. `create_item` is called only if the item is kept."""
        if self._seen_count % self._stride == 0:
            self.items.append(create_item())
        self._seen_count += 1
        if len(self.items) == 2 * self._target_count:
            self.items, self._stride = self.items[::2], 2 * self._stride
