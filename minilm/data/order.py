"""The numbers that decide every batch. A stored run resumes exactly only as long as they stay."""

import hashlib

import numpy as np

BLOCK_BYTES, MAX_BLOCKS = 32 << 10, 1 << 22
WINDOW_BYTES = 4 << 20
BUFFER_BYTES, OPEN_PARTS = 32 << 20, 8  # of data that is read forward
SAMPLE_BYTES = 1 << 20
HELD_OUT_SHARE, HELD_OUT_MAX_BYTES = 0.01, 2 << 20


def permutation(count: int, *key: int) -> np.ndarray:
    # RandomState, because NumPy promises that its numbers never change; Generator's may.
    return np.random.RandomState(list(hashlib.sha256(repr(key).encode()).digest())).permutation(count)


def piece_size(data_size: int, seq_len: int) -> int:
    """Bytes in a piece of a long document. Small data is cut finer, to have parts to shuffle and to hold out."""
    return max(256, min(data_size // 64, max(BLOCK_BYTES, 16 * seq_len)))
