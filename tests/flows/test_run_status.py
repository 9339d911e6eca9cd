from contextlib import suppress

from oddmill.project.context import Project
from oddmill_flows.run_status import read_run_status, track_run_status, update_run_status


def test_run_that_no_longer_holds_the_lock_is_reported_as_interrupted(tmp_path):
    project = Project(tmp_path)
    assert read_run_status(project) is None
    with suppress(KeyboardInterrupt), track_run_status(project):
        with track_run_status(project):
            update_run_status(project, stage="fit")
        assert read_run_status(project)["state"] == "running"
        raise KeyboardInterrupt
    assert read_run_status(project).items() >= {"state": "interrupted", "stage": "fit"}.items()


def test_third_party_error_message_is_not_stored(tmp_path):
    with suppress(ValueError), track_run_status(Project(tmp_path)):
        raise ValueError("postgresql://user:secret@host")
    assert read_run_status(Project(tmp_path))["error"] == "ValueError"
