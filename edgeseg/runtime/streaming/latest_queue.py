"""A queue that passes only the latest item from a producer thread to a slower consumer."""

import threading
from typing import Generic, TypeVar

Item = TypeVar("Item")


class LatestItemQueue(Generic[Item]):
    """A queue with a capacity of one. `dropped_count` counts the items that were replaced."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._item: Item | None = None
        self._is_closed = False
        self.dropped_count = 0

    def put_item(self, item: Item) -> None:
        """Store `item` without blocking, replacing any item that has not been read."""
        with self._condition:
            self.dropped_count += self._item is not None
            self._item = item
            self._condition.notify()

    def get_item(self) -> Item | None:
        """Block until there is an item. Return None if the queue is closed and empty."""
        with self._condition:
            self._condition.wait_for(lambda: self._item is not None or self._is_closed)
            item, self._item = self._item, None
            return item

    def close(self) -> None:
        """Wake every consumer. A stored item can still be read."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
