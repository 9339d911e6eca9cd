"""Time every command, endpoint and Python call, on a small and a large input of each modality.

    python benchmarks/everywhere.py [--media table video] [--sizes small]

Each is compared with a baseline, a lower bound for that operation. For a command, it is a new
Python process that imports the required libraries and reads the input; for training, that plus a
warm `oddmill.fit`; for an endpoint, the health check's round trip plus the same scoring in process.
The data is simulated. Commands that do not read the input are timed on the table projects only.
"""

import argparse
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import pandas as pd
import psutil
from tabulate import tabulate

import oddmill
import simulated
from large_tables import make_synthetic_table, measure_process

INPUT_SIZES = {
    "table": (2_000, 200_000),
    "sequence": (2_000, 50_000),
    "images": (40, 200),
    "video": (8, 32),
}
_COLUMN_ROLES: dict[str, dict[str, Any]] = {"table": {"id": "id"}, "sequence": {"time": "step"}}
_PROGRAM = Path(sys.executable).with_name("oddmill")
_LEDGER_IMPORTS = (
    "import click, cryptography.hazmat.primitives.asymmetric.ed25519, pydantic, sqlalchemy"
)
_SCORING_IMPORTS = f"{_LEDGER_IMPORTS}, onnxruntime, pandas"
_TRAINING_IMPORTS = f"{_SCORING_IMPORTS}, sklearn.ensemble, torch"
_PLATFORM_IMPORTS = f"{_TRAINING_IMPORTS}, dvc.repo, great_expectations, mlflow, prefect.flows"
_FILE_LOOP = "import glob, sys\nfor f in glob.glob(sys.argv[1] + '/*'): "
_READ_PROGRAMS = {
    "table": f"import pandas\n{_FILE_LOOP}pandas.read_csv(f, engine='pyarrow')",
    "images": f"import PIL.Image\n{_FILE_LOOP}PIL.Image.open(f).load()",
    "video": f"import av\n{_FILE_LOOP}sum(1 for _ in av.open(f).decode(video=0))",
}
_READ_PROGRAMS["sequence"] = _READ_PROGRAMS["table"]


class BenchmarkCase:
    def __init__(self, modality: str, size: str, directory: Path) -> None:
        self.modality = modality
        self.size = size
        self.results = list[list[Any]]()
        self.source = directory / "source"
        self.project = directory / "p"
        self.directory = directory
        self.count = INPUT_SIZES[modality][size == "large"]
        self.source.mkdir()
        simulated.INPUT_WRITERS[modality](self.source, self.count, 0)
        self.file = min(self.source.iterdir())

    def record_result(
        self, operation: str, seconds: float, megabytes: float | None, baseline: float
    ) -> None:
        self.results.append(
            [self.modality, self.size, operation, seconds, megabytes, baseline, seconds / baseline]
        )
        print(*self.results[-1], file=sys.stderr)

    def measure_baseline(self, imports: str, reads_input: bool = False) -> float:
        code = f"{imports}\n{_READ_PROGRAMS[self.modality]}" if reads_input else imports
        return measure_process(sys.executable, "-c", code, self.source)["seconds"]

    def measure_command(
        self, command_line: str, baseline: float, *extra_arguments: object, name: str = ""
    ) -> None:
        metrics = measure_process(
            _PROGRAM, "-C", self.project, *command_line.split(), *extra_arguments
        )
        self.record_result(
            name or command_line.partition(" -")[0], metrics["seconds"], metrics["MB"], baseline
        )

    def measure_call(
        self, operation: str, function: Callable[[], Any], baseline: float | None, repeats: int = 1
    ) -> Any:
        """Time `function`. The recorded memory is the RSS of this process afterwards."""
        start_time = time.perf_counter()
        for _ in range(repeats):
            result = function()
        self.last_seconds = (time.perf_counter() - start_time) / repeats
        self.record_result(
            operation,
            self.last_seconds,
            psutil.Process().memory_info().rss / 2**20,
            baseline or self.last_seconds,
        )
        return result

    def read_input(self) -> Any:
        return (
            pd.read_csv(self.file, engine="pyarrow")
            if self.modality in _COLUMN_ROLES
            else self.source
        )

    def measure_all(self) -> None:
        column_roles = _COLUMN_ROLES.get(self.modality, {})
        output_path = self.directory / "out.csv"
        rows = self.read_input()
        scorer = self.measure_call("oddmill.fit", lambda: oddmill.fit(rows, **column_roles), None)
        fit_seconds = self.last_seconds
        ledger_baseline = self.measure_baseline(_LEDGER_IMPORTS)
        scoring_baseline = self.measure_baseline(_SCORING_IMPORTS, True)
        options = [
            argument for role, column in column_roles.items() for argument in (f"--{role}", column)
        ]
        self.measure_command("init . --data", scoring_baseline, self.source, *options)
        self.measure_command(
            "run", self.measure_baseline(_PLATFORM_IMPORTS, True) + fit_seconds, name="run, first"
        )
        self.measure_command(
            "run", self.measure_baseline(f"{_LEDGER_IMPORTS}, dvc.repo"), name="run, unchanged"
        )
        self.measure_call("scorer.score", lambda: scorer.score(rows), None)
        self.measure_command(
            "score", scoring_baseline + self.last_seconds, self.source, "-o", output_path
        )
        self.measure_command("verify", ledger_baseline)
        self.measure_command(
            "reproduce 1", self.measure_baseline(_TRAINING_IMPORTS, True) + fit_seconds
        )
        self.measure_command("export 1 -o", ledger_baseline, self.directory / "bundle.zip")
        self.measure_command(
            "contract update --dry-run",
            self.measure_baseline(f"{_SCORING_IMPORTS}, great_expectations", True),
        )
        self.measure_command(
            "monitor", self.measure_baseline(f"{_SCORING_IMPORTS}, prefect.flows, scipy.stats")
        )
        if self.modality == "video":
            self.measure_command(
                "video fingerprint", scoring_baseline, self.source, "-o", output_path
            )
        self.measure_python_and_server(scorer, rows)
        if self.modality == "table":
            self.measure_release_commands(ledger_baseline, output_path)

    def measure_python_and_server(self, scorer: Any, rows: Any) -> None:
        single_input = rows[:1] if self.modality in _COLUMN_ROLES else self.file
        self.measure_call("scorer.save", lambda: scorer.save(self.directory / "saved"), None)
        self.measure_call(
            "oddmill.load, a directory", lambda: oddmill.load(self.directory / "saved"), None, 3
        )
        self.measure_call(
            "oddmill.load, a project", lambda: oddmill.load(self.project), self.last_seconds, 3
        )
        self.measure_call("scorer.score, one", lambda: scorer.score(single_input), None, 5)
        single_seconds = self.last_seconds
        self.measure_call(
            "scorer.explain, one", lambda: scorer.explain(single_input), single_seconds, 3
        )
        if self.modality in _COLUMN_ROLES:
            csv_text = rows[:10_000].to_csv(index=False)
            self.measure_call(
                "scorer.score, a CSV",
                lambda: scorer.score(pd.read_csv(io.StringIO(csv_text))),
                None,
            )
            bodies = [
                (
                    "one",
                    single_input.to_json(orient="records"),
                    "application/json",
                    single_seconds,
                    50,
                )
            ]
            bodies += [("a CSV", csv_text, "text/csv", self.last_seconds, 3)]
        else:
            bodies = [
                ("one", self.file.read_bytes(), "application/octet-stream", single_seconds, 3)
            ]
        with self.run_server("serve", "/ping") as measure_request:
            round_trip_seconds = measure_request("GET", "/health", None, 50)
            for name, body, content_type, baseline, repeats in bodies:
                for path in ("/score", "/invocations"):
                    request_options = {"content": body, "headers": {"content-type": content_type}}
                    measure_request(
                        "POST",
                        path,
                        round_trip_seconds + baseline,
                        repeats,
                        f", {name}",
                        **request_options,
                    )
            for path in ("/version", "/metrics", "/openapi.json", "/docs"):
                measure_request("GET", path, round_trip_seconds, 20)

    def measure_release_commands(self, ledger_baseline: float, scores_path: Path) -> None:
        self.measure_command("--help", self.measure_baseline("import click"))
        for command_line in ("status", "history", "lineage", "batch list", "key", "gc"):
            self.measure_command(command_line, ledger_baseline)
        self.measure_command(
            "verify", ledger_baseline, self.directory / "bundle.zip", name="verify, a bundle"
        )
        label_frame = pd.read_csv(scores_path, nrows=20)[["prediction_id"]].assign(label="normal")
        label_frame.to_csv(labels_path := self.directory / "labels.csv", index=False)
        self.measure_command(
            "lineage --prediction",
            self.measure_baseline(_SCORING_IMPORTS),
            label_frame["prediction_id"][0],
            name="lineage, a prediction",
        )
        self.measure_command("label", self.measure_baseline(_SCORING_IMPORTS), labels_path)
        settings_path = self.project / "oddmill.yaml"
        settings_path.write_text(
            settings_path.read_text().replace("approval: false", "approval: true")
        )
        simulated.write_table(self.source, self.count // 10, self.count)
        fit_seconds = next(row[3] for row in self.results if row[2] == "oddmill.fit")
        self.measure_command(
            "run", self.measure_baseline(_PLATFORM_IMPORTS) + fit_seconds, name="run, a tenth more"
        )
        self.measure_command(
            "promote 2 --force --reason x", self.measure_baseline(_SCORING_IMPORTS), name="promote"
        )
        os.environ["ODDMILL_ACTOR"] = "another"
        self.measure_command("approve 2", ledger_baseline, name="approve")
        del os.environ["ODDMILL_ACTOR"]
        self.measure_command("rollback --reason x", ledger_baseline)
        self.measure_command("retire 2", ledger_baseline, name="retire")
        batches_json = subprocess.check_output(
            [_PROGRAM, "-C", self.project, "batch", "list", "--json"]
        )
        for verb in ("exclude", "accept"):
            self.measure_command(
                f"batch {verb} --reason x", ledger_baseline, json.loads(batches_json)[-1]["id"]
            )
        with self.run_server("ui", "/") as measure_request:
            round_trip_seconds = measure_request("GET", "/static/console.css", None, 20)
            for path in ("/", "/review", "/versions", "/lineage"):
                measure_request("GET", path, round_trip_seconds, 10)

    @contextmanager
    def run_server(self, command: str, ready_path: str) -> Iterator[Callable[..., float]]:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        baseline = self.measure_baseline(f"{_LEDGER_IMPORTS}, granian, onnxruntime")
        start_time = time.perf_counter()
        process = psutil.Popen(
            [_PROGRAM, "-C", self.project, command, "--port", str(port)], stdout=2
        )
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

        def measure_request(
            method: str,
            path: str,
            baseline: float | None,
            repeats: int,
            name: str = "",
            **request_options: Any,
        ) -> float:
            client.request(method, path, **request_options).raise_for_status()
            start_time = time.perf_counter()
            for _ in range(repeats):
                client.request(method, path, **request_options).raise_for_status()
            seconds = (time.perf_counter() - start_time) / repeats
            rss = process.memory_info().rss
            self.record_result(
                f"{command}: {method} {path}{name}", seconds, rss / 2**20, baseline or seconds
            )
            return seconds

        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    client.get(ready_path)
                    break
                time.sleep(0.01)
            rss = process.memory_info().rss / 2**20
            self.record_result(
                f"{command}, startup", time.perf_counter() - start_time, rss, baseline
            )
            yield measure_request
        finally:
            process.terminate()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--media", nargs="+", choices=INPUT_SIZES, default=list(INPUT_SIZES))
    parser.add_argument(
        "--sizes", nargs="+", choices=["small", "large"], default=["small", "large"]
    )
    options = parser.parse_args()
    results = []
    oddmill.fit(make_synthetic_table(300), id="id")
    for modality in options.media:
        for size in options.sizes:
            with tempfile.TemporaryDirectory() as temporary_directory:
                os.environ["ODDMILL_KEYS"] = str(Path(temporary_directory, "keys"))
                case = BenchmarkCase(modality, size, Path(temporary_directory))
                case.measure_all()
                results += case.results
    headers = ["modality", "size", "operation", "seconds", "MB", "baseline", "ratio"]
    print(tabulate(results, headers, floatfmt=("", "", "", ".4f", ".0f", ".4f", ".1f")))


if __name__ == "__main__":
    main()
