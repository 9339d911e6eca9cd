"""The wall time of commands on one ADBench table, optionally against a baseline pipeline.

python benchmarks/run_time.py TABLE.npz [--baseline SCRIPT]

SCRIPT is called with the table's path in a temporary directory. Its first run is listed separately.
The platform's overhead is a warm full run minus training alone, which is a warm `oddmill.fit`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import oddmill  # The import disables library telemetry, for the baseline too.

REPEATS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=lambda text: Path(text).resolve())
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve())
    options = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    frame = pd.DataFrame(np.load(options.table)["X"]).add_prefix("x")
    durations = dict[str, list[float]]()

    with (
        tempfile.TemporaryDirectory() as project_directory,
        tempfile.TemporaryDirectory() as baseline_directory,
    ):

        def time_command(name: str, *command: object, cwd: str = project_directory) -> None:
            start_time = time.perf_counter()
            subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True)
            durations.setdefault(name, []).append(time.perf_counter() - start_time)

        for repeat in range(REPEATS + 1):
            # Every value changes, so that every stage is stale and runs in full.
            (frame * (1 + 1e-6 * repeat)).to_csv(Path(project_directory, "table.csv"), index=False)
            if repeat == 0:
                time_command("init", "oddmill", "init", ".", "--data", "table.csv")
            time_command("warm full run" if repeat else "first run", "oddmill", "run")
            time_command("unchanged run", "oddmill", "run")
            time_command("score", "oddmill", "score", "table.csv", "-o", "scores.csv")
            time_command("status", "oddmill", "status")
            time_command("--help", "oddmill", "--help")
            if options.baseline:
                time_command(
                    "baseline, warm" if repeat else "baseline, first",
                    sys.executable,
                    options.baseline,
                    options.table,
                    cwd=baseline_directory,
                )
    for _ in range(REPEATS + 1):
        start_time = time.perf_counter()
        oddmill.fit(frame)
        durations.setdefault("training alone", []).append(time.perf_counter() - start_time)
    del durations["training alone"][0]
    for name, seconds in durations.items():
        print(f"{name:<16}{statistics.median(seconds):6.2f} s")


if __name__ == "__main__":
    main()
