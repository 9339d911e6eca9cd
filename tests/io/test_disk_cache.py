import os
from unittest.mock import Mock

from oddmill.io.disk_cache import DiskCache, get_or_compute_json


def make_cache(directory, max_entries=None):
    return DiskCache(
        directory,
        read=lambda path: int(path.read_text()),
        write=lambda path, value: path.write_text(str(value)),
        max_entries=max_entries,
    )


def test_value_is_computed_once_even_if_falsy(tmp_path):
    compute = Mock(return_value=0)
    assert make_cache(tmp_path / "cache").get_or_compute("a", compute) == 0
    assert make_cache(tmp_path / "cache").get_or_compute("a", compute) == 0
    assert compute.call_count == 1


def test_corrupt_entry_is_replaced(tmp_path):
    (tmp_path / "a").write_text("corrupt")
    cache = make_cache(tmp_path)
    assert cache.get_or_compute("a", lambda: 7) == 7
    assert cache.get("a") == 7


def test_disabled_or_unwritable_cache_still_computes(tmp_path):
    (tmp_path / "file").touch()
    for cache in (make_cache(None), make_cache(tmp_path / "file")):
        assert cache.get_or_compute("a", lambda: 7) == 7
        assert cache.get("a") is None


def test_least_recently_used_entry_is_evicted(tmp_path):
    cache = make_cache(tmp_path, max_entries=2)
    for mtime, name in enumerate("ab"):
        cache.put(name, 1)
        os.utime(tmp_path / name, (mtime, mtime))
    cache.get("a")
    cache.put("c", 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]


def test_json_is_recomputed_if_digest_differs_or_file_is_corrupt(tmp_path):
    path = tmp_path / "result.json"
    compute = Mock(return_value={"shape": (1, 2)})
    for _ in range(2):
        assert get_or_compute_json(path, "a", compute) == {"digest": "a", "shape": [1, 2]}
    assert compute.call_count == 1
    assert get_or_compute_json(path, "b", compute)["digest"] == "b"
    path.write_text("{")
    assert get_or_compute_json(path, "b", compute)["digest"] == "b"
    assert compute.call_count == 3
