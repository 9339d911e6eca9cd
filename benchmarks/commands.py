"""Measures the wall time and peak memory of an `oddmill` command."""

import subprocess
import sys
import time
from pathlib import Path

# A child inherits its parent's peak RSS, so a small intermediate process launches the command.
_LAUNCHER_PROGRAM = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=2, check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure_command(*arguments: object) -> tuple[float, float]:
    """Return the wall time in seconds, and the peak RSS of the largest process in MB."""
    program = Path(sys.executable).with_name("oddmill")
    start_time = time.perf_counter()
    peak_kilobytes = subprocess.check_output(
        [sys.executable, "-Sc", _LAUNCHER_PROGRAM, program, *map(str, arguments)]
    )
    return time.perf_counter() - start_time, int(peak_kilobytes) / 1_024
