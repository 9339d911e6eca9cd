"""Sets of rows as half-open ranges, which is how snapshots store them."""

from collections.abc import Sequence

import numpy as np

type Ranges = list[tuple[int, int]]


def mask_to_ranges(mask: np.ndarray) -> Ranges:
    """Return the runs of true values in `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def ranges_to_mask(ranges: Sequence[tuple[int, int]], length: int) -> np.ndarray:
    """Return a mask of `length` values that is true within `ranges`."""
    mask = np.zeros(length, bool)
    for start, stop in ranges:
        mask[start:stop] = True
    return mask
