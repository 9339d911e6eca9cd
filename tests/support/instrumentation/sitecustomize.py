"""On a test's PYTHONPATH, this watches every Python process that the test starts.

WATCH_NETWORK names a file in which to note each address that is looked up or connected to.
WATCH_STEPS names a file in which the command notes each step that changes something on disk.
KILL_AT_STEP makes the command kill itself, as `kill -9` would, at that step. A file that the
step opens for writing is left empty.
"""

import os
import sqlite3
import sys

_NETWORK, _STEPS = os.environ.get("WATCH_NETWORK"), os.environ.pop("WATCH_STEPS", None)
_KILL_AT = int(os.environ.pop("KILL_AT_STEP", 0))
_logs = {
    path: os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for path in (_NETWORK, _STEPS)
    if path
}
_count = 0


def _step(what, truncates=None):
    global _count
    # How often these are written depends on file times, and steps must be the same each time.
    remembered = ("cache.db", "__pycache__", "cache/digests")
    if any(name in what for name in remembered) or what.endswith(("rwlock.lock", "btime")):
        return
    _count += 1
    if _count == _KILL_AT:
        if truncates and os.access(truncates, os.W_OK):
            os.truncate(truncates, 0)
        os.kill(os.getpid(), 9)
    if _STEPS:
        os.write(_logs[_STEPS], f"{what}\n".encode())


def _watch(event, arguments):
    if _NETWORK and event in (
        "socket.connect",
        "socket.sendto",
        "socket.getaddrinfo",
        "socket.gethostbyname",
    ):
        address = arguments[1] if event in ("socket.connect", "socket.sendto") else arguments
        if isinstance(address, tuple):
            host = address[0].decode() if isinstance(address[0], bytes) else address[0]
            os.write(_logs[_NETWORK], f"{host}\n".encode())
    elif _STEPS or _KILL_AT:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event == "os.rename":
            truncates = writes and arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int)
            _step(f"{event} {arguments[0]}", truncates and arguments[0])


def _connect(*arguments, _original=sqlite3.connect, **options):
    connection = _original(*arguments, **options)
    connection.set_trace_callback(lambda text: text == "COMMIT" and _step(f"commit {arguments[0]}"))
    return connection


sys.addaudithook(_watch)
if _STEPS or _KILL_AT:
    sqlite3.connect = sqlite3.dbapi2.connect = _connect
