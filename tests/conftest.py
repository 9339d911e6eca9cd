import os
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

import oddmill  # noqa: F401  (turns every library's telemetry off)
from oddmill.demo.aurora_scene import make_incident_scene, make_normal_scene, render_scene
from oddmill.pipeline.creation import create_project
from support import ProjectFixture, make_clip_table
from support.images import save_tiny_backbone, write_plate_images
from support.timeseries import make_pump_series

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Make deprecation warnings errors in the commands that tests run, as they are in the tests."""
    os.environ["PYTHONWARNINGS"] = ",".join(config.getini("filterwarnings"))


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def session_environment(session_directory):
    os.environ.update(
        ODDMILL_KEYS=str(session_directory / "keys"),
        XDG_CACHE_HOME=str(session_directory / "cache"),
        HF_HOME=os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        ODDMILL_ACTOR="first-engineer",
        DVC_SITE_CACHE_DIR=str(session_directory / "dvc-site"),
    )


def build_once(directory, name, build):
    with FileLock(directory / f"{name}.lock"):
        if not (directory / f"{name}.done").exists():
            build(directory / name)
            (directory / f"{name}.done").touch()
    return ProjectFixture(directory / name)


@pytest.fixture(scope="session")
def one_version_template(session_directory):
    """Read-only: a project that has run once, through Prefect."""

    def build(root):
        ProjectFixture.from_frame(root, make_clip_table(1_500), id="clip").run_cli("run")

    return build_once(session_directory, "one-version", build)


@pytest.fixture(scope="session")
def three_versions_template(session_directory, one_version_template):
    """Read-only: versions 1, 2 and 3 were each champion in turn."""

    def build(root):
        fixture = one_version_template.copy_to(root)
        for night in (2, 3):
            fixture.add_source_file(make_clip_table(1_500, night, 10_000 * night))
            fixture.run_pipeline()
        assert fixture.ledger_state.champion == 3

    return build_once(session_directory, "three-versions", build)


@pytest.fixture
def project_fixture(one_version_template, tmp_path):
    return one_version_template.copy_to(tmp_path / "site")


@pytest.fixture
def project_with_three_versions(three_versions_template, tmp_path):
    return three_versions_template.copy_to(tmp_path / "site")


@pytest.fixture(scope="session")
def backbone(session_directory):
    return build_once(session_directory, "backbone", save_tiny_backbone).root


@pytest.fixture(scope="session")
def image_project_template(session_directory, backbone):
    """Read-only: a project in the MVTec layout, which has run once through Prefect."""

    def build(root):
        fixture = ProjectFixture(root)
        write_plate_images(fixture.source_directory / "train/good", range(110))
        write_plate_images(fixture.source_directory / "test/good", range(200, 235))
        write_plate_images(
            fixture.source_directory / "test/hole",
            range(300, 312),
            fixture.source_directory / "ground_truth/hole",
        )
        (fixture.source_directory / "train/good/broken.png").write_bytes(
            b"\x89PNG\r\n\x1a\nnot really"
        )
        (fixture.source_directory / "notes.txt").write_text("line 3")
        create_project(root, {"source": str(fixture.source_directory)}, name="clips")
        fixture.update_settings(
            images={"backbone": str(backbone), "size": 112}, training={"budget": 0.1}
        )
        (root / "said.txt").write_text(fixture.run_cli("run").stdout)

    return build_once(session_directory, "one-image-version", build)


@pytest.fixture
def image_project(image_project_template, tmp_path):
    return image_project_template.copy_to(tmp_path / "site")


@pytest.fixture(scope="session")
def sequence_project_template(session_directory):
    def build(root):
        fixture = ProjectFixture.from_frame(root, make_pump_series(), time="at", series="pump")
        fixture.update_settings(
            training={"candidates": ["default"], "methods": {"next-step": {"steps": 40}}}
        )
        fixture.run_pipeline()

    return build_once(session_directory, "one-sequence-version", build)


@pytest.fixture
def sequence_project(sequence_project_template, tmp_path):
    return sequence_project_template.copy_to(tmp_path / "site")


@pytest.fixture(scope="session")
def video_project_template(session_directory):
    """Clips in mixed sizes and rates, and one cut short."""

    def build(root):
        fixture = ProjectFixture(root)
        for seed in range(12):
            size, rate = [((192, 120), 10), ((128, 96), 15)][seed % 2]
            render_scene(
                make_normal_scene(seed), fixture.source_directory / f"{seed}.mp4", size, rate
            )
        (fixture.source_directory / "cut.mp4").write_bytes(
            (fixture.source_directory / "0.mp4").read_bytes()[:-2_000]
        )
        create_project(
            root, {"source": str(fixture.source_directory), "frame_rate": 10}, name="clips"
        )
        fixture.update_settings(
            training={
                "candidates": ["default"],
                "methods": {"next-frame": {"steps": 150}},
            }
        )
        fixture.run_pipeline()
        np.save(
            root / "truth.npy",
            render_scene(make_incident_scene(101), root / "tonight/intruder.mp4"),
        )

    return build_once(session_directory, "one-video-version", build)
