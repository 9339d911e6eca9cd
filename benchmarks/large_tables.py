"""Time and total peak memory of `init`, `run` and `score` on large tables.

python benchmarks/large_tables.py 100000 1000000 10000000 [--formats csv parquet]
python benchmarks/large_tables.py 1000000 --nights 10      a directory with a new file per night
python benchmarks/large_tables.py --aurora                 one night of 50,000 cameras
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from oddmill.demo.aurora import simulate_clip_features
from oddmill.io.writers import TableWriter, write_table

COLUMN_COUNT = 30
CAMERA_COUNT = 50_000
CLIPS_PER_CAMERA = 40

_CHUNK_ROWS = 100_000


def make_synthetic_table(row_count: int, first_id: int = 0) -> pd.DataFrame:
    """Return an id and 30 features of six latent factors: 24 floats and 6 integers."""
    structure_rng = np.random.default_rng(0)
    rng = np.random.default_rng([1, first_id])
    latent_factors = rng.normal(size=(row_count, 6))
    x = np.tanh(latent_factors @ structure_rng.normal(size=(6, COLUMN_COUNT)) / 3) + rng.normal(
        0, 0.1, (row_count, COLUMN_COUNT)
    )
    x = x * structure_rng.uniform(1, 100, COLUMN_COUNT) + structure_rng.uniform(
        0, 200, COLUMN_COUNT
    )
    frame = pd.DataFrame(x.round(4)).add_prefix("x")
    frame[frame.columns[-6:]] = frame.iloc[:, -6:].round().astype(int)
    frame.insert(0, "id", np.arange(first_id, first_id + row_count))
    return frame


def write_synthetic_table(path: Path, row_count: int, first_id: int = 0) -> None:
    with TableWriter(path) as writer:
        for start in range(0, row_count, _CHUNK_ROWS):
            writer.write(
                make_synthetic_table(min(_CHUNK_ROWS, row_count - start), first_id + start)
            )


def measure_process(*command: object) -> dict[str, float]:
    """Run `command`. Memory is the peak RSS of its process tree, including Prefect's server."""
    start_time = time.perf_counter()
    peak_rss = 0
    process = psutil.Popen(list(map(str, command)), stdout=sys.stderr)
    while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
        with suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            peak_rss = max(peak_rss, sum(member.memory_info().rss for member in tree))
        time.sleep(0.05)
    if wait_result[1]:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(wait_result[1]), process.args)
    seconds = time.perf_counter() - start_time
    cpu_seconds = wait_result[2].ru_utime + wait_result[2].ru_stime
    return {"seconds": seconds, "CPU seconds": cpu_seconds, "MB": peak_rss / 2**20}


def measure_oddmill(*arguments: object) -> dict[str, float]:
    return measure_process(Path(sys.executable).with_name("oddmill"), *arguments)


def get_disk_megabytes(*paths: Path) -> float:
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return sum(file.stat().st_size for file in files) / 2**20


def measure_commands(
    source: Path, input_path: Path, project: Path, id_column: str
) -> dict[str, dict[str, float]]:
    """Measure `init`, `run` and `score`, with the size of each one's input or output on disk."""
    return {
        "init": measure_oddmill("init", project, "--data", source, "--id", id_column)
        | {"MB on disk": get_disk_megabytes(source)},
        "run": measure_oddmill("-C", project, "run")
        | {"MB on disk": get_disk_megabytes(project / "data", project / ".dvc")},
        "score": measure_oddmill(
            "-C", project, "score", input_path, "-o", project / f"out{input_path.suffix}"
        )
        | {"MB on disk": get_disk_megabytes(project / "predictions")},
    }


def measure_single_table(
    directory: Path, row_count: int, file_format: str
) -> dict[str, dict[str, float]]:
    write_synthetic_table(table := directory / f"table.{file_format}", row_count)
    return measure_commands(table, table, directory / "project", "id")


def measure_nightly_runs(
    directory: Path, row_count: int, file_format: str, night_count: int
) -> dict[str, dict[str, float]]:
    source = directory / "nights"
    project = directory / "project"
    measurements = {}
    for night in range(night_count):
        write_synthetic_table(source / f"{night:03}.{file_format}", row_count, night * row_count)
        if not night:
            measure_oddmill("init", project, "--data", source, "--id", "id")
        measurements[f"night {night + 1}"] = measure_oddmill("-C", project, "run")
    return measurements | {"unchanged": measure_oddmill("-C", project, "run")}


def measure_aurora(directory: Path, file_format: str) -> dict[str, dict[str, float]]:
    """Train on one night, and score the next."""
    row_count = CAMERA_COUNT * CLIPS_PER_CAMERA
    paths = [directory / f"{night}.{file_format}" for night in (1, 2)]
    for night, path in enumerate(paths):
        write_table(
            simulate_clip_features(row_count, night, 1 + night * row_count, intruders=0), path
        )
    return measure_commands(paths[0], paths[1], directory / "project", "clip")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*")
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet"])
    parser.add_argument("--nights", type=int)
    parser.add_argument("--aurora", action="store_true")
    options = parser.parse_args()
    results = {}
    for file_format in options.formats:
        for row_count in [CAMERA_COUNT * CLIPS_PER_CAMERA] if options.aurora else options.rows:
            with tempfile.TemporaryDirectory() as temporary_directory:
                if options.aurora:
                    measurements = measure_aurora(Path(temporary_directory), file_format)
                elif options.nights:
                    measurements = measure_nightly_runs(
                        Path(temporary_directory), row_count, file_format, options.nights
                    )
                else:
                    measurements = measure_single_table(
                        Path(temporary_directory), row_count, file_format
                    )
            results |= {
                (file_format, f"{row_count:,}", step): metrics
                for step, metrics in measurements.items()
            }
    print(pd.DataFrame(results).T.round(1).to_string())


if __name__ == "__main__":
    main()
