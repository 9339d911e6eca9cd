"""Runs the `sh` and `python` blocks of the guides in order, on one small project."""

import json
import re
import shlex
import shutil
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import pandas as pd
import pytest

from support import (
    FAST_TRAINING_CONFIG,
    REPOSITORY_ROOT,
    ProjectFixture,
    find_free_port,
    make_clip_table,
    run_command,
    run_in_background,
    wait_until,
)

GUIDES = ("training", "promotion", "auditing", "operations")
FAST_FIT_PREAMBLE = (
    "import functools, oddmill\n"
    f"oddmill.fit = functools.partial(oddmill.fit, training={FAST_TRAINING_CONFIG})\n"
)
APPROVER_ENVIRONMENT = {"ODDMILL_ACTOR": "second-engineer"}
# These run with `--json` appended, so that the test can assert on their results.
JSON_COMMANDS = ("batch list", "lineage --prediction", "verify", "reproduce")


def iter_guide_commands():
    """Yield the argument list of each `sh` line and of each whole `python` block."""
    for guide in GUIDES:
        text = (REPOSITORY_ROOT / "docs" / f"{guide}.md").read_text()
        for language, block in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", text):
            if language == "python":
                yield ["python", "-c", FAST_FIT_PREAMBLE + block]
            else:
                for line in block.replace("\\\n", "").splitlines():
                    yield shlex.split(line, comments=True)


class GuideRunner:
    """Runs commands in the current directory, with the setup that the guides assume."""

    def __init__(self, exit_stack):
        self.exit_stack = exit_stack
        self.port = str(find_free_port())
        self.stdout_by_command = {}
        self.fixture = ProjectFixture(Path("clips").resolve())
        self.fixture.source_directory = Path("nights").resolve()
        self.fixture.add_source_file(make_clip_table(1_500))
        make_clip_table(200, 9, 90_000, intruders=1).to_csv("tonight.csv", index=False)
        # Each hook runs once, before the first command that starts with its key.
        self.pending_setup_hooks = {
            "run": lambda: self.fixture.update_settings(training=FAST_TRAINING_CONFIG),
            "batch list": self.ingest_incident_batches,
            "contract update": self.add_file_without_brightness,
            "status": self.fixture.run_pipeline,
            "promote 2 --reason the alarms": self.require_approval,
            "verify --head": self.write_trusted_keys,
            "label": self.write_label_file,
        }
        self.placeholders = {
            "BATCH": lambda: self.fixture.ledger_state.held[0],
            "TIME": lambda: datetime.now().isoformat(" "),
            "PREDICTION": lambda: pd.read_csv("alarms.csv")["prediction_id"].iloc[-1],
            "HEAD": lambda: self.get_json("verify")["head"],
            "KEY": lambda: self.get_stdout("export").split()[-1],
            "8000": lambda: self.port,
        }

    def ingest_incident_batches(self):
        for night in (2, 3):
            self.fixture.add_source_file(make_clip_table(100, night, 10_000 * night, intruders=50))
        self.fixture.run_pipeline()

    def add_file_without_brightness(self):
        self.fixture.add_source_file(make_clip_table(600, 4, 40_000).drop(columns="brightness"))

    def require_approval(self):
        self.fixture.update_settings(gate={"require_approval": True})

    def write_trusted_keys(self):
        keys = run_command("key").stdout + run_command("key", **APPROVER_ENVIRONMENT).stdout
        Path("trusted-keys.txt").write_text(keys)

    def write_label_file(self):
        intruder_row = pd.read_csv("alarms.csv").tail(1)
        intruder_row.assign(label="intruder").to_csv("reviewed.csv", index=False)

    def get_stdout(self, prefix):
        outputs = self.stdout_by_command.items()
        return next(stdout for command, stdout in outputs if command.startswith(prefix))

    def get_json(self, prefix):
        return json.loads(self.get_stdout(prefix))

    def run_guide_command(self, argv):
        program, *arguments = argv
        subcommand = arguments[2:] if arguments[0] == "-C" else arguments
        command = " ".join(subcommand if program == "oddmill" else argv)
        for prefix in [prefix for prefix in self.pending_setup_hooks if command.startswith(prefix)]:
            self.pending_setup_hooks.pop(prefix)()
        arguments = [
            self.placeholders[argument]() if argument in self.placeholders else argument
            for argument in arguments
        ]
        if subcommand[0] == "serve":
            self.start_server(arguments[2:], ready_text=f":{self.port}")
        elif subcommand[0] == "schedule":
            self.start_server([*arguments[2:], "--port", find_free_port()], ready_text="0 * * * *")
        elif program == "curl":
            arguments = [argument.replace(":8000", f":{self.port}") for argument in arguments]
            # The server prints its address just before it accepts connections.
            retry_options = ("--retry-connrefused", "--retry", 5)
            result = run_command(*arguments, *retry_options, program=shutil.which("curl"))
            self.stdout_by_command[command] = result.stdout
        else:
            if command.startswith(JSON_COMMANDS):
                arguments.append("--json")
            environment = APPROVER_ENVIRONMENT if subcommand[0] == "approve" else {}
            result = run_command(*arguments, program=program, **environment)
            self.stdout_by_command[command] = result.stdout

    def start_server(self, arguments, ready_text):
        process = self.exit_stack.enter_context(run_in_background(self.fixture, *arguments))
        wait_until(lambda: ready_text in process.log.read_text(), 180)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("curl"), reason="the guides use curl")
def test_guide_commands_produce_the_documented_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "localhost")
    with ExitStack() as exit_stack:
        runner = GuideRunner(exit_stack)
        for argv in iter_guide_commands():
            runner.run_guide_command(argv)
        history = runner.fixture.run_cli_json("history", "--limit", 0)
        runner.fixture.run_cli("verify")

    assert list(runner.pending_setup_hooks) == []
    decisions = [
        (entry["kind"], entry["champion"])
        for entry in sorted(history, key=lambda entry: entry["seq"])
        if entry["kind"] not in ("enrol", "batch", "register")
    ]
    assert decisions == [
        ("verdict", 1),
        ("contract", 1),
        ("verdict", 1),
        ("promote", 2),
        ("rollback", 1),
        ("promote", 1),
        ("approve", 2),
        ("retire", 2),
        ("label", 2),
    ]
    assert [batch["status"] for batch in runner.get_json("batch list")].count("held") == 2
    assert runner.fixture.ledger_state.held == []
    assert pd.read_csv("alarms.csv")["is_anomaly"].iloc[-1]
    assert "version 1" in runner.get_stdout("gc").lower()
    assert runner.get_json("lineage --prediction")["version"] == 1
    assert runner.get_json("reproduce")["reproduced"]
    response = runner.get_json("curl")
    assert response["model_version"] == 2
    assert response["predictions"][0]["reasons"]
