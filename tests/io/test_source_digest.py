import pytest

from oddmill.io.source_digest import get_cache_version, hash_modules


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    """Create a package that fails on import, so that hashing cannot execute it unnoticed."""
    directory = tmp_path / "hashed_package"
    (directory / "nested").mkdir(parents=True)
    for name in ("__init__.py", "first.py", "nested/second.py"):
        (directory / name).write_text("raise RuntimeError\n")
    monkeypatch.syspath_prepend(tmp_path)
    return directory


def test_digest_covers_only_sources_of_named_modules(package_directory):
    package_digest = hash_modules("hashed_package")
    module_digest = hash_modules("hashed_package.first")
    (package_directory / "notes.txt").write_text("not source code")
    assert hash_modules("hashed_package") == package_digest
    (package_directory / "nested/second.py").write_text("value = 1\n")
    assert hash_modules("hashed_package") != package_digest
    assert hash_modules("hashed_package.first") == module_digest


@pytest.mark.parametrize("name", ["hashed_package.missing", "missing_hashed_package"])
def test_missing_module_raises(package_directory, name):
    with pytest.raises(ModuleNotFoundError) as raised:
        hash_modules("hashed_package", name)
    assert raised.value.name == name


def test_cache_version_is_computed_once_per_process(package_directory):
    expected = hash_modules("hashed_package.first")[:8]
    assert get_cache_version("hashed_package.first") == expected
    (package_directory / "first.py").write_text("value = 1\n")
    assert get_cache_version("hashed_package.first") == expected
