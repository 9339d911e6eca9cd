"""`oddmill serve` against `mlflow models serve`: the same registered model, one worker each.

python benchmarks/serving.py PROJECT ROWS.csv [--soak]

It needs the load generator `wrk`, which shares the machine with the server. With --soak, only
oddmill runs: it serves a million single-row requests while its RSS is printed.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import pandas as pd
import psutil

from oddmill.audit.status import get_project_status
from oddmill.project.context import Project

LOAD_SECONDS = 5
MILLISECONDS_PER_UNIT = {"us": 1e-3, "ms": 1, "s": 1e3}


@contextmanager
def run_server(command: list[str], **env: str) -> Iterator[tuple[str, psutil.Process, float]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    url = f"http://127.0.0.1:{port}"
    start_time = time.perf_counter()
    devnull = subprocess.DEVNULL
    server = psutil.Popen(
        [*command, "--port", str(port)],
        env=os.environ | env | {"PATH": path},
        stdout=devnull,
        stderr=devnull,
    )
    try:
        with httpx.Client() as client:
            while server.poll() is None:
                try:
                    if client.get(f"{url}/ping").status_code == 200:
                        break
                except httpx.TransportError:
                    time.sleep(0.02)
        yield url, server, time.perf_counter() - start_time
    finally:
        processes = [*server.children(recursive=True), server]
        for process in processes:
            process.terminate()
        psutil.wait_procs(processes)


def get_rss_megabytes(server: psutil.Process) -> float:
    return sum(p.memory_info().rss for p in [server, *server.children(recursive=True)]) / 1e6


def generate_load(
    url: str, rows: pd.DataFrame, connections: int, seconds: int = LOAD_SECONDS
) -> tuple[float, float]:
    """Run `wrk`, and return rows per second and the median latency in milliseconds."""
    body = json.dumps({"dataframe_records": rows.to_dict("records")})
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(
            'wrk.method = "POST"\nwrk.headers["Content-Type"] = "application/json"\nwrk.body ='
            f" [==[{body}]==]\n"
        )
        script.flush()
        command = [
            "wrk",
            "-t1",
            f"-c{connections}",
            f"-d{seconds}s",
            "--latency",
            "-s",
            script.name,
            f"{url}/invocations",
        ]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in output or "Socket errors" in output:
        raise SystemExit(f"Some requests failed:\n{output}")
    median = re.findall(r"50%\s+([\d.]+)(\w+)", output)[0]
    return (
        float(re.findall(r"Requests/sec:\s+([\d.]+)", output)[0]) * len(rows),
        float(median[0]) * MILLISECONDS_PER_UNIT[median[1]],
    )


def measure_server(command: list[str], rows: pd.DataFrame, **env: str) -> dict[str, float]:
    with run_server(command, **env) as (url, server, startup_seconds):
        metrics = {"startup, s": startup_seconds}
        for connections in (1, 16):
            names = (
                f"requests/s, {connections} connections",
                f"median ms, {connections} connections",
            )
            metrics |= dict(zip(names, generate_load(url, rows[:1], connections), strict=True))
        metrics["memory, MB"] = get_rss_megabytes(server)
        metrics["rows/s in batches of 1,000"] = generate_load(url, rows[:1_000], 2)[0]
        return metrics | {"memory after batches, MB": get_rss_megabytes(server)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--soak", action="store_true")
    options = parser.parse_args()
    rows = pd.read_csv(options.rows)
    oddmill_command = ["oddmill", "-C", str(options.project), "serve"]
    if options.soak:
        with run_server(oddmill_command) as (url, server, _):
            request_count = 0.0
            while request_count < 1e6:
                request_count += 10 * generate_load(url, rows[:1], 32, 10)[0]
                print(
                    f"{request_count:>9,.0f} requests  {get_rss_megabytes(server):.1f} MB",
                    flush=True,
                )
        return
    status = get_project_status(Project.open(options.project))
    mlflow_command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        status["champion"]["model_uri"],
        "--env-manager",
        "local",
        "--workers",
        "1",
    ]
    table = pd.DataFrame(
        {
            "oddmill": measure_server(oddmill_command, rows),
            "mlflow": measure_server(
                mlflow_command, rows, MLFLOW_TRACKING_URI=status["tracking_uri"]
            ),
        }
    )
    print(table.assign(ratio=table["oddmill"] / table["mlflow"]).round(3).to_string())


if __name__ == "__main__":
    main()
