"""Digests of source code, which decide when cached and trained results are outdated."""

from functools import cache
from importlib import util
from pathlib import Path

from oddmill.io.files import hash_file, hash_json


def hash_modules(*names: str) -> str:
    """Return a digest of the source files of modules and packages, without executing them.

    Raises:
        ModuleNotFoundError: A module does not exist. Ignoring it would stop retraining unnoticed.
    """
    return hash_json([_hash_module(name) for name in names])


def _hash_module(name: str) -> dict[str, str]:
    top_level, *parts = name.split(".")
    spec = util.find_spec(top_level)
    locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    digests: dict[str, str] = {}
    for path in (Path(location, *parts) for location in locations if location):
        files = (
            [*path.rglob("*.py"), *path.glob("templates/*")]
            if path.is_dir()
            else [path.with_suffix(".py")]
        )
        digests |= {
            file.relative_to(path.parent).as_posix(): hash_file(file)
            for file in files
            if file.is_file()
        }
    if not digests:
        raise ModuleNotFoundError(f"no source file of {name!r} was found", name=name)
    return digests


@cache
def get_cache_version(*modules: str) -> str:
    """Return a short `hash_modules`, computed once per process, for the keys of disk caches."""
    return hash_modules(*modules)[:8]
