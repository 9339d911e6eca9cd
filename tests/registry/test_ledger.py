import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from oddmill.audit.verify import verify_project
from oddmill.errors import IntegrityError, StateError
from oddmill.io.files import encode_canonical_json, hash_bytes
from oddmill.project.context import Project
from oddmill.registry.ledger.details import ContractDetails
from oddmill.registry.ledger.entries import Change, LedgerHead
from oddmill.registry.ledger.signing import Actor
from oddmill.registry.ledger.store import Ledger
from support import query_sqlite, raises_code


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    for number in range(5):
        append_note(project, number)
    return project


def append_note(project, number=0):
    return Ledger(project).append_change(
        Change("contract", number, ContractDetails(reason=f"note {number}"))
    )


def execute_sql(project, statement, *values):
    return query_sqlite(project.paths.ledger / "ledger.db", statement, *values)


def get_problem_codes(project, **options):
    return verify_project(project, **options).problem_codes


def find_problem(project, code, **options):
    """Return the message of the first problem with `code`."""
    report = verify_project(project, **options)
    assert code in report.problem_codes, report.problems
    return report.problems[report.problem_codes.index(code)]


def test_an_actor_is_enrolled_once_and_their_key_stays_private_outside_the_project(
    project, session_directory
):
    report = verify_project(project)
    assert (report.problems, report.entries, list(report.signers.values())) == (
        [],
        6,
        ["first-engineer"],
    )
    assert stat.S_IMODE((session_directory / "keys/first-engineer.pem").stat().st_mode) == 0o600
    assert not list(project.root.rglob("*.pem"))


def test_verifying_needs_no_private_key(project, tmp_path, monkeypatch):
    monkeypatch.setenv("ODDMILL_KEYS", str(tmp_path / "none"))
    assert get_problem_codes(project) == [] and not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("statement", "code", "value"),
    [
        (
            (
                "UPDATE ledger_entries SET content = replace(content, 'note 1', 'note 9') WHERE"
                " seq = 3"
            ),
            "altered_entry",
            "entry 3",
        ),
        ("UPDATE ledger_entries SET subject = 'x' WHERE seq = 3", "altered_entry", "'subject'"),
        (
            "UPDATE ledger_entries SET signature = lower(signature) WHERE seq = 4",
            "invalid_signature",
            "entry 4",
        ),
        ("DELETE FROM ledger_entries WHERE seq = 3", "missing_entry", "entry 3"),
        ("DELETE FROM ledger_entries WHERE seq > 4", "truncated_ledger", "entry 6"),
        ("DELETE FROM ledger_entries", "truncated_ledger", "head.json"),
        ("UPDATE ledger_entries SET seq = 7 WHERE seq = 2", "moved_entry", "entry 2"),
        ("DELETE FROM ledger_head", "head_mismatch", "entry 0"),
    ],
)
def test_an_altered_row_is_reported(project, statement, code, value):
    execute_sql(project, statement)
    assert value in find_problem(project, code)


def test_recomputing_the_digest_does_not_hide_an_edit(project):
    body = Ledger(project).get_entry(6).body.model_dump() | {"actor": "someone-else"}
    execute_sql(
        project,
        "UPDATE ledger_entries SET content = ?, digest = ? WHERE seq = 6",
        encode_canonical_json(body),
        hash_bytes(encode_canonical_json(body)),
    )
    assert "entry 6" in find_problem(project, "invalid_signature")


def test_a_truncated_ledger_cannot_be_signed_with_another_key_or_appended_to(project, monkeypatch):
    monkeypatch.setenv("ODDMILL_ACTOR", "stranger")
    other_actor = Actor.from_environment()
    head = LedgerHead(seq=4, digest=Ledger(project).get_entry(4).digest)
    forged = head.model_copy(
        update={"key": other_actor.public_key, "signature": other_actor.sign(head.message)}
    )
    execute_sql(project, "DELETE FROM ledger_entries WHERE seq > 4")
    execute_sql(project, "UPDATE ledger_head SET content = ?", forged.model_dump_json())
    (project.paths.ledger / "head.json").write_text(forged.model_dump_json())
    assert "truncated_ledger" in get_problem_codes(project)
    with raises_code("truncated_ledger", error_class=IntegrityError):
        append_note(project)


def test_a_restored_backup_is_detected_with_an_expected_head(project, tmp_path):
    shutil.copytree(project.paths.ledger, tmp_path / "backup")
    earlier = Ledger(project).get_last_entry().digest
    latest = append_note(project).digest
    assert get_problem_codes(project, head=earlier) == get_problem_codes(project, head=latest) == []
    shutil.copytree(tmp_path / "backup", project.paths.ledger, dirs_exist_ok=True)
    assert get_problem_codes(project, head=latest) == ["unknown_head"]


def test_an_outdated_head_file_is_repaired_and_not_reported(project):
    file = project.paths.ledger / "head.json"
    outdated = file.read_bytes()
    append_note(project)
    current = file.read_bytes()
    file.write_bytes(outdated)
    assert get_problem_codes(project) == [] and file.read_bytes() == current


def test_a_missing_head_file_is_reported_until_the_head_digest_is_given(project):
    head = Ledger(project).get_last_entry().digest
    (project.paths.ledger / "head.json").unlink()
    assert get_problem_codes(project) == ["missing_head"]
    assert get_problem_codes(project, head=head) == get_problem_codes(project) == []


def test_an_untrusted_signer_is_reported(project, monkeypatch):
    trusted = [Actor.from_environment().public_key]
    monkeypatch.setenv("ODDMILL_ACTOR", "stranger")
    append_note(project)
    assert get_problem_codes(project) == []
    assert "stranger" in find_problem(project, "untrusted_key", trusted=trusted)


def test_concurrent_writers_each_read_the_latest_state(tmp_path):
    def increment_baseline(_):
        Ledger(Project(tmp_path)).append_entry(
            lambda state, seq: Change(
                "contract",
                seq,
                ContractDetails(),
                state.replace(baseline_version=(state.baseline_version or 0) + 1),
            )
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment_baseline, range(24)))
    assert Ledger(Project(tmp_path)).get_state().baseline_version == 24
    assert get_problem_codes(Project(tmp_path)) == []


def test_a_ledger_from_a_newer_release_is_refused(project):
    execute_sql(project, "UPDATE ledger_revision SET version_num = '9999'")
    with raises_code("unsupported_format", "9999", error_class=StateError):
        Ledger(project).get_state()
