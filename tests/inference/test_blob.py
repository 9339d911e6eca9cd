import os
import time
from dataclasses import replace
from unittest.mock import Mock

import numpy as np

from oddmill.inference.blob import Blob, evict_unused_entries


def test_derived_array_is_cached_until_corrupt(tmp_path):
    blob = replace(Blob.from_bytes("image", b"content"), cache=tmp_path)
    compute = Mock(return_value=np.arange(100))
    for _ in range(2):
        np.testing.assert_array_equal(blob.get_or_compute("key", compute), np.arange(100))
    assert compute.call_count == 1
    [path] = (tmp_path / "key").iterdir()
    path.write_bytes(path.read_bytes()[:-8])
    np.testing.assert_array_equal(blob.get_or_compute("key", compute), np.arange(100))
    assert compute.call_count == 2


def test_eviction_retains_entries_that_were_read(tmp_path):
    blob = replace(Blob.from_bytes("image", b"content"), cache=tmp_path)
    for key in ("used", "unused"):
        blob.get_or_compute(key, lambda: np.arange(3))
        os.utime(tmp_path / key / f"{blob.digest}.npy", (0, 0))
    start_time = time.time()
    blob.get_or_compute("used", Mock(side_effect=AssertionError))
    evict_unused_entries(tmp_path, start_time)
    assert [path.parent.name for path in tmp_path.glob("*/*.npy")] == ["used"]
