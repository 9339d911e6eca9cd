"""Detects near-duplicate images, including resized and recompressed copies."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from oddmill.dataset.rows import SPLIT_KEY, THUMBNAIL_SIGNATURE
from oddmill.modalities.image.metadata import THUMBNAIL_SIZE

# In grey levels, between the pixels of two thumbnails.
_MAX_MEAN_DIFFERENCE = 0.5
_MAX_PIXEL_DIFFERENCE = 3
_NEIGHBOR_COUNT = 32


def merge_near_duplicate_keys(rows: pd.DataFrame, stored: list[pd.DataFrame]) -> pd.DataFrame:
    """Return `rows`, with each near duplicate's split key replaced by that of its first match.

    Matches are searched in `stored`, then in `rows`. A fixed camera's images of one scene can all
    match, so an image that matches many distinct files is not treated as a duplicate.
    """
    combined = pd.concat(
        [
            frame[[SPLIT_KEY, THUMBNAIL_SIGNATURE]]
            for frame in [*stored, rows]
            if THUMBNAIL_SIGNATURE in frame
        ]
    )
    stored_count = len(combined) - len(rows)
    keys = combined[SPLIT_KEY].to_numpy(copy=True)
    readable = np.flatnonzero(combined[THUMBNAIL_SIGNATURE].notna())
    if not len(readable):
        return rows
    packed = bytes.fromhex("".join(combined[THUMBNAIL_SIGNATURE].iloc[readable]))
    thumbnails = np.frombuffer(packed, np.uint8).reshape(len(readable), -1)
    # Similar thumbnails are also similar after pooling, in few enough dimensions for a k-d tree.
    cell_size = THUMBNAIL_SIZE // 4
    pooled = thumbnails.reshape(-1, 4, cell_size, 4, cell_size).mean(axis=(2, 4))
    pooled = pooled.reshape(len(readable), -1)
    original_keys = keys[readable]
    start = int(readable.searchsorted(stored_count))
    neighbors = KDTree(pooled).query(pooled[start:], _NEIGHBOR_COUNT, distance_upper_bound=4)[1]
    for index, candidates in enumerate(neighbors, start):
        candidates = candidates[candidates < len(readable)]
        differences = np.abs(thumbnails[candidates].astype(np.int16) - thumbnails[index])
        matches = candidates[
            (differences.mean(axis=1) <= _MAX_MEAN_DIFFERENCE)
            & (differences.max(axis=1) <= _MAX_PIXEL_DIFFERENCE)
        ]
        if len(matches) > 1 and len(set(original_keys[matches])) <= _NEIGHBOR_COUNT // 4:
            keys[readable[index]] = keys[readable[matches.min()]]
    return rows.assign(**{SPLIT_KEY: keys[stored_count:]})
