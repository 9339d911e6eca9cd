"""Console page latency in the demo project, and with a million predictions and 1,000 versions.

python benchmarks/console_scale.py

The demo scores one night, so that its pages are not empty. The large project is a copy of it. Its
log covers 30 days, in blocks of 100 predictions as a server writes them. Its versions are real
ledger entries, each with a batch and a verdict, that share the files of one demo version.
The champion's record lists 1,000 batches.

Both consoles run concurrently and requests alternate, so background load affects them equally.
"""

import argparse
import math
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import numpy as np
from tabulate import tabulate

from oddmill.demo.aurora import simulate_clip_features
from oddmill.io.files import hash_file, read_json, write_json
from oddmill.monitoring.log import PredictionLog
from oddmill.monitoring.prediction_batch import PredictionBatch
from oddmill.project.context import Project
from oddmill.project.paths import BATCH_CHECKS_FILE
from oddmill.registry.ledger.details import Registration
from oddmill.registry.ledger.entries import Change
from oddmill.registry.versions import VersionRegistry

ODDMILL = (sys.executable, "-m", "oddmill")
REPEATS = 21


def add_versions(versions: VersionRegistry, version_count: int) -> None:
    ledger = versions.ledger
    batch, registration, verdict = (
        ledger.find_entries(kind)[0].body.details for kind in ("batch", "register", "verdict")
    )
    for number in range(ledger.get_state().latest + 1, version_count + 1):
        ledger.append_change(Change("batch", f"{number:08x}", batch))
        if number == version_count:
            registration = copy_registration_with_batches(versions, registration, version_count)
        state = ledger.get_state().replace(latest=number)
        seq = ledger.append_change(Change("register", number, registration, state)).seq + 1
        details = verdict.model_copy(
            update={"champion": state.champion, "follows": state.champion_entry_seq}
        )
        ledger.append_change(
            Change(
                "verdict", number, details, state.replace(champion=number, champion_entry_seq=seq)
            )
        )


def copy_registration_with_batches(
    versions: VersionRegistry, registration: Registration, batch_count: int
) -> Registration:
    """Copy a version, with a record that lists its last batch `batch_count` times."""
    root = versions.project.root
    path = registration.path + "-large"
    directory = shutil.copytree(root / registration.path, root / path)
    files = dict(registration.files)
    data, checks = (read_json(directory / f"record/{name}.json") for name in ("data", "validation"))
    batches, checks = (
        [items[-1] | {"id": f"{number:08x}"} for number in range(batch_count)]
        for items in (data["batches"], checks)
    )
    for name, content in (("data", {"batches": batches}), ("validation", checks)):
        write_json(directory / f"record/{name}.json", content)
        files[f"record/{name}.json"] = hash_file(directory / f"record/{name}.json")
    write_json(root / BATCH_CHECKS_FILE, checks)
    return registration.model_copy(update={"path": path, "files": files})


def add_predictions(versions: VersionRegistry, day_count: int, row_count: int) -> str:
    """Log predictions, and return the id of the oldest, which is the slowest to look up."""
    scorer = versions.load_scorer()
    log = PredictionLog(versions.project)
    for day in reversed(range(day_count)):
        night = simulate_clip_features(math.ceil(row_count / day_count), day, day * row_count)
        values = scorer.parse_inputs(night)
        timestamp = time.time() - 86_400 * day
        scores = scorer.score_batch(values)
        results = np.column_stack(
            [np.full(len(scores), timestamp), scores, *scorer.apply_threshold(scores)]
        )
        ids = night["clip"].astype(str).tolist()
        predictions = PredictionBatch(f"{day:012x}", 0, scorer.version, results, ids, values)
        blocks = (
            predictions.slice_rows(start, start + 100) for start in range(0, len(predictions), 100)
        )
        log.write_batches(blocks, {scorer.version: values.schema}, keep_days=day_count)
        log.list_daily_files()[0].rename(
            log.directory / f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d}.db"
        )
    return f"{day_count - 1:012x}-0"


@contextmanager
def run_console(root: Path) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*ODDMILL, "-C", root, "ui", "--port", str(port)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    client.get("/static/icon.svg")
                    break
                time.sleep(0.02)
            yield client
        finally:
            process.terminate()


def measure_page_milliseconds(client: httpx.Client, path: str) -> float:
    """Return the time until the page is complete. Only verification may still be pending."""
    start_time = time.perf_counter()
    allowed_spinner_count = path.startswith("/lineage")
    while (
        client.get(path).raise_for_status().content.count(b'class="spinner"')
        > allowed_spinner_count
    ):
        time.sleep(0.1)
    return 1_000 * (time.perf_counter() - start_time)


def get_page_paths(latest_version: int, prediction_id: str) -> dict[str, str]:
    return {
        "overview": "/",
        "review": "/review",
        "review, oldest prediction": f"/review?prediction={prediction_id}",
        "versions": "/versions",
        "an early version": "/versions/1",
        "audit bundle": f"/versions/{latest_version}/bundle.zip",
        "lineage": "/lineage",
        "lineage of a date": "/lineage?q=2999-01-01",
        "lineage, oldest prediction": f"/lineage?q={prediction_id}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", type=Path, help="a finished demo project to copy")
    demo_directory = parser.parse_args().demo
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(ODDMILL_KEYS=f"{directory}/keys", ODDMILL_ACTOR="benchmark")
        if demo_directory is None:
            subprocess.run([*ODDMILL, "demo"], cwd=directory, check=True, capture_output=True)
            demo_directory = Path(directory, "aurora-demo")
        small, large = (
            VersionRegistry(Project(shutil.copytree(demo_directory, Path(directory, name))))
            for name in ("small", "large")
        )
        add_versions(large, 1_000)
        paths = [
            get_page_paths(small.ledger.get_state().latest, add_predictions(small, 1, 600)),
            get_page_paths(1_000, add_predictions(large, 30, 1_000_000)),
        ]
        table = []
        with (
            run_console(small.project.root) as small_client,
            run_console(large.project.root) as large_client,
        ):
            for name in paths[0]:
                durations = [
                    (
                        measure_page_milliseconds(small_client, paths[0][name]),
                        measure_page_milliseconds(large_client, paths[1][name]),
                    )
                    for _ in range(REPEATS)
                ]
                medians = [statistics.median(times) for times in zip(*durations, strict=True)]
                table.append(
                    [
                        name,
                        *medians,
                        medians[1] / medians[0],
                        *durations[0],
                        durations[0][1] / durations[0][0],
                    ]
                )
    headers = ["page", "demo, ms", "large, ms", "ratio", "first: demo", "large", "ratio"]
    print(tabulate(table, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
