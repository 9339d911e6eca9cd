"""A cache of file digests, so that a run need not read every earlier file again."""

import os
import time
from contextlib import suppress
from pathlib import Path

from oddmill.io.files import hash_bytes, hash_file

# A file that changed this recently could change again and keep its timestamps.
_COARSEST_CLOCK_NS = 2 * 10**9


def hash_file_cached(path: Path, cache: Path | None) -> str:
    """Return the SHA-256 of `path`, from the directory `cache` if it has a current entry.

    The file is hashed again if its size, inode, mtime or ctime has changed. No program can set
    ctime, so only corruption below the file system is missed. `verify` detects that too, since it
    uses no cache.
    """
    if cache is None:
        return hash_file(path)
    # Not a `DiskCache`, whose `utime` on each hit and rename on each miss are slow for many files.
    entry_path = cache / "digests" / hash_bytes(os.fsencode(path))
    now_ns = time.time_ns()
    stat = path.stat()
    signature = f"{stat.st_size} {stat.st_ino} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode()
    with suppress(OSError):
        cached_digest, _, cached_signature = entry_path.read_bytes().partition(b" ")
        if cached_signature == signature:
            return cached_digest.decode()
    digest = hash_file(path)
    if stat.st_ctime_ns < now_ns - _COARSEST_CLOCK_NS:
        # A lost or truncated entry only causes a miss.
        with suppress(OSError):
            entry_path.parent.mkdir(parents=True, exist_ok=True)
            entry_path.write_bytes(digest.encode() + b" " + signature)
    return digest
