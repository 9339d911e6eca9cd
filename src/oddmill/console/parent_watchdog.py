"""Runs a command, and terminates its process group when stdin closes.

The parent's exit closes stdin, even on SIGKILL. This process must lead its own process group.
"""

import os
import signal
import subprocess
import sys
import threading


def main() -> None:
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_watch_parent, daemon=True).start()
    os._exit(child.wait())


def _watch_parent() -> None:
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
