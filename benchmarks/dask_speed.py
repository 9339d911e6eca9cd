"""Training and scoring time on two Dask workers and in one process, and whether results are equal.

    python benchmarks/dask_speed.py [--rows 1000000]

The workers start before the timing, each in its own working directory. The single process trains
on one core and scores on all cores.
"""

import argparse
import filecmp
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import distributed

import oddmill as oddmill_package
from large_tables import make_synthetic_table, measure_oddmill, write_synthetic_table

SITE_COUNT = 12
ROWS_PER_SITE = 600


def start_cluster(directory: Path, stack: ExitStack) -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    loopback_options = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--host"]
    worker_arguments = [
        "worker",
        address,
        "--nthreads=1",
        "--no-nanny",
        *loopback_options,
        "127.0.0.1",
    ]
    for index, arguments in enumerate(
        [["scheduler", *loopback_options, address], worker_arguments, worker_arguments]
    ):
        (working_directory := directory / f"dask-{index}").mkdir()
        program = Path(sys.executable).with_name("dask")
        process = subprocess.Popen(
            [program, *arguments], cwd=working_directory, stderr=subprocess.DEVNULL
        )
        stack.enter_context(process)
        stack.callback(process.kill)
    with distributed.Client(address, timeout=60) as client:
        client.wait_for_workers(2)
        client.run(
            exec,
            "import oddmill.pipeline.segment_training, oddmill_flows.dask_executor, torch._dynamo",
        )
    return address


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    seconds = dict[str, list[float]]()
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        directory = Path(temporary_directory)
        address = start_cluster(directory, stack)
        rows = make_synthetic_table(SITE_COUNT * ROWS_PER_SITE)
        rows.to_csv(directory / "one.csv", index=False)
        rows.assign(site=rows["id"] % SITE_COUNT).to_csv(directory / "sites.csv", index=False)
        write_synthetic_table(input_path := directory / "night.csv", options.rows)
        for name, services in (("local", ""), ("dask", f"services:\n  dask: {address}\n")):
            for dataset, init_options, budget in (
                ("one", [], 40),
                ("sites", ["--per", "site"], 10),
            ):
                project = directory / f"{name}-{dataset}"
                measure_oddmill(
                    "init",
                    project,
                    "--data",
                    directory / f"{dataset}.csv",
                    "--id",
                    "id",
                    *init_options,
                )
                settings_path = project / "oddmill.yaml"
                text = settings_path.read_text().replace("budget: 10 ", f"budget: {budget} ")
                settings_path.write_text(text + services)
                metrics = measure_oddmill("-C", project, "run")
                seconds.setdefault(f"run, {dataset}", []).append(metrics["seconds"])
            metrics = measure_oddmill(
                "-C",
                directory / f"{name}-one",
                "score",
                input_path,
                "-o",
                directory / f"{name}.csv",
            )
            seconds.setdefault("score", []).append(metrics["seconds"])
        are_identical = filecmp.cmp(
            directory / "local.csv", directory / "dask.csv", shallow=False
        ) and all(
            len(
                {
                    oddmill_package.load(directory / f"{n}-sites", version).digest
                    for n in ("local", "dask")
                }
            )
            == 1
            for version in range(1, SITE_COUNT + 2)
        )
    for operation, (local_seconds, dask_seconds) in seconds.items():
        print(
            f"{operation}: {local_seconds:.1f} s local, {dask_seconds:.1f} s on Dask,"
            f" speed-up {local_seconds / dask_seconds:.2f}"
        )
    print("The scorers and the scores are", "identical." if are_identical else "NOT identical.")


if __name__ == "__main__":
    main()
