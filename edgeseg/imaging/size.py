"""The size of an image, with the width first."""

import re
from typing import NamedTuple

from edgeseg.errors import EdgesegError


class Size(NamedTuple):
    """The size of an image in pixels. `str(Size(512, 384))` is "512x384".

    Attributes:
        width: the number of columns.
        height: the number of rows.
    """

    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> "Size":
        """Parse `text` in the form WIDTHxHEIGHT, such as "512x384", or raise EdgesegError."""
        match = re.fullmatch(r"\s*(\d{1,9})\s*[xX]\s*(\d{1,9})\s*", text)
        if not match:
            raise EdgesegError(
                f"The size {text!r} is invalid.",
                "Write WIDTHxHEIGHT, such as 512x384.",
            )
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"
