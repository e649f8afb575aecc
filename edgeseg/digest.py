"""Short hashes that identify values, for cache keys and for detecting changes."""

import hashlib
from collections.abc import Iterable

import numpy as np


def compute_digest(values: Iterable[object]) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `values`.

    Run directories store digests, so the result for given values must not change.

    Args:
        values: bytes, NumPy arrays (hashed by shape and content), or objects with a stable `repr`.
    """
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(repr(value.shape).encode())
            value = value.tobytes()
        hasher.update(value if isinstance(value, bytes) else repr(value).encode())
    return hasher.hexdigest()[:16]
