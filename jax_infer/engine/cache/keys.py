"""The prefix cache's keys. Each is a hash of a salt and of all the tokens up to some position."""

import hashlib

import numpy as np


def page_keys(parent: bytes, tokens: np.ndarray, page_size: int) -> list[bytes]:
    """A key for each whole page of `tokens`. `parent` is the key before them, or the salt."""
    keys = []
    for stop in range(page_size, len(tokens) + 1, page_size):
        keys.append(parent := key_after(parent, tokens[stop - page_size : stop]))
    return keys


def key_after(parent: bytes, tokens: np.ndarray) -> bytes:
    # A collision would give one request another's context, so the hash is a cryptographic one.
    return hashlib.sha256(parent + tokens.tobytes()).digest()
