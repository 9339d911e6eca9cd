"""Recovery from SIGKILL at many steps, from a full disk, and from concurrent commands."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from conftest import build_once
from oddmill.audit.verify import verify_project
from oddmill.project.factories import open_embedded_mlflow_store
from support import SITECUSTOMIZE_DIRECTORY, assert_recovers, make_clip_table

pytestmark = pytest.mark.long

# The command's arguments, its number of kill points, and the valid champions afterwards.
CASES = {
    "run": (["run"], 26, {3, 4}),
    "promote": (["promote", 1, "--reason", "test", "--force"], 12, {3, 1}),
    "rollback": (["rollback", "--reason", "test"], 12, {3, 2}),
}


@pytest.fixture(scope="session")
def get_prepared_project(session_directory, three_versions_template):
    """A function that returns a project prepared for a command, and that command's steps."""

    def prepare_project(name):
        def build_project(root):
            fixture = three_versions_template.copy_to(root)
            fixture.run_pipeline()
            if name == "run":
                fixture.add_source_file(make_clip_table(1_500, 4, 40_000))
            fixture.copy_to(root.with_suffix(".traced")).run_cli(
                *CASES[name][0],
                PYTHONPATH=SITECUSTOMIZE_DIRECTORY,
                WATCH_STEPS=str(root.with_suffix(".steps")),
            )

        fixture = build_once(session_directory, f"before-{name}", build_project)
        return fixture, fixture.root.with_suffix(".steps").read_text().splitlines()

    return prepare_project


@pytest.mark.parametrize(
    ("name", "point_index"),
    [(name, point_index) for name in CASES for point_index in range(CASES[name][1])],
)
def test_project_recovers_from_sigkill(get_prepared_project, tmp_path, name, point_index):
    template, steps = get_prepared_project(name)
    arguments, point_count, champions = CASES[name]
    assert len(steps) >= point_count
    fixture = template.copy_to(tmp_path / "project")
    step = round((point_index + 1) * len(steps) / point_count)
    fixture.run_cli(
        *arguments, expect=-9, PYTHONPATH=SITECUSTOMIZE_DIRECTORY, KILL_AT_STEP=str(step)
    )
    assert_recovers(fixture, champions)
    assert name != "run" or fixture.ledger_state.champion == fixture.ledger_state.latest


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", tmp_path],
        capture_output=True,
        check=False,
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize(
    ("name", "free_kb"),
    [("run", kb) for kb in (0, 100, 500, 1_500, 3_000, 4_500)]
    + [(name, kb) for name in ("promote", "rollback") for kb in (0, 12, 40)],
)
def test_project_recovers_from_a_full_disk(get_prepared_project, small_disk, name, free_kb):
    template, _ = get_prepared_project(name)
    fixture = template.copy_to(small_disk / "project")
    arguments, _, champions = CASES[name]
    disk = os.statvfs(small_disk)
    (small_disk / "filler").write_bytes(bytes(disk.f_bavail * disk.f_frsize - 1_024 * free_kb))
    result = fixture.run_cli(*arguments, expect=None)
    assert result.returncode in ((1,) if free_kb == 0 else (0, 1))
    assert result.returncode == 0 or result.error_code == "disk_full", result.stderr
    assert fixture.versions.load_scorer().version in champions
    (small_disk / "filler").unlink()
    assert_recovers(fixture, champions)


def test_twenty_concurrent_promotions_leave_a_linear_history(project_with_three_versions):
    fixture = project_with_three_versions
    start_seq = fixture.versions.ledger.get_last_entry().seq

    def promote_version(client_index):
        return fixture.run_cli(
            "promote",
            1 + client_index % 3,
            "--reason",
            f"client {client_index}",
            "--force",
            expect=None,
            ODDMILL_ACTOR=f"client-{client_index}",
        )

    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(promote_version, range(20)))
    assert {result.error_code for result in results if result.returncode} <= {"already_champion"}
    promotions = [
        entry.body
        for entry in reversed(fixture.versions.ledger.find_entries("promote", "verdict"))
        if entry.seq >= start_seq
    ]
    assert len(promotions) - 1 == sum(result.returncode == 0 for result in results) > 1
    for before, after in pairwise(promotions):
        details = after.details.to_json()
        assert details["evidence"]["champion"] == before.state.champion
        assert details["follows"] == before.seq
    assert verify_project(fixture.project).problems == []
    assert (
        open_embedded_mlflow_store(fixture.project).get_aliases("clips")["champion"]
        == fixture.ledger_state.champion
    )
