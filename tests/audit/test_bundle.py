import base64
import json
import zipfile

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from oddmill.audit.bundle import export_bundle, verify_bundle
from oddmill.registry.ledger.signing import Actor
from support import run_command


@pytest.fixture
def bundle(one_version_template, tmp_path):
    export_bundle(one_version_template.versions, 1, tmp_path / "bundle.zip", with_rows=False)
    return tmp_path / "bundle.zip"


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def verify_members(path, contents):
    """Verify a new bundle beside `path` that has these `contents`."""
    changed_path = path.with_name("changed.zip")
    with zipfile.ZipFile(changed_path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return verify_bundle(changed_path, [Actor.from_environment().public_key])


def test_a_bundle_verifies_elsewhere_against_a_public_key_only(one_version_template, tmp_path):
    one_version_template.run_cli("export", 1, "-o", tmp_path / "v1.zip")
    (tmp_path / "team.pub").write_text(run_command("key").stdout)
    options = {"cwd": tmp_path, "ODDMILL_KEYS": str(tmp_path / "keys")}
    result = run_command("verify", "v1.zip", "--key", "team.pub", "--json", **options)
    assert json.loads(result.stdout)["ok"]
    other_key = run_command("key", **options).stdout.split()[0]
    result = run_command("verify", "v1.zip", "--key", other_key, "--json", expect=1, **options)
    assert json.loads(result.stdout)["problem_codes"] == ["untrusted_key"]


def test_the_statement_is_in_toto_in_a_dsse_envelope(bundle, one_version_template):
    envelope = json.loads(read_members(bundle)["statement.dsse.json"])
    payload = base64.b64decode(envelope["payload"])
    signed = f"DSSEv1 28 application/vnd.in-toto+json {len(payload)} ".encode() + payload
    key = Ed25519PublicKey.from_public_bytes(base64.b64decode(Actor.from_environment().public_key))
    key.verify(base64.b64decode(envelope["signatures"][0]["sig"]), signed)
    statement = json.loads(payload)
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["subject"] == [
        {
            "name": "models:/clips/1",
            "digest": {"sha256": one_version_template.versions.load_scorer().digest},
        }
    ]


def test_training_rows_are_included_only_on_request(bundle, one_version_template):
    contents = read_members(bundle)
    assert b"data:image/png" in contents["model-card.html"]
    assert b"PRIVATE KEY" not in b"".join(contents.values())
    assert not [name for name in contents if name.endswith((".onnx", ".parquet", "manifest.json"))]
    export_bundle(one_version_template.versions, 1, bundle, with_rows=True)
    assert {name.rpartition(".")[2] for name in read_members(bundle)} >= {"onnx", "parquet"}
    assert verify_bundle(bundle, []).problems == []


def test_any_change_to_a_member_is_reported(bundle):
    contents = read_members(bundle)
    assert verify_members(bundle, contents).problems == []
    for name, content in contents.items():
        middle = len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        [code] = verify_members(bundle, contents | {name: flipped}).problem_codes
        is_envelope = name == "statement.dsse.json"
        assert code in (
            ["invalid_signature", "invalid_bundle"] if is_envelope else ["altered_file"]
        )

    report = verify_members(bundle, contents | {"extra.txt": b""})
    assert report.problem_codes == ["unexpected_file"]
    assert "extra.txt" in report.problems[0]
    del contents["model-card.html"]
    report = verify_members(bundle, contents)
    assert report.problem_codes == ["missing_file"]
    assert "model-card.html" in report.problems[0]
    bundle.write_bytes(bundle.read_bytes()[:-100])
    assert verify_bundle(bundle, []).problem_codes == ["invalid_bundle"]


@pytest.mark.parametrize("command", ["status", "verify"])
def test_status_and_verify_do_not_import_jinja(one_version_template, command):
    result = one_version_template.run_cli(command, PYTHONPROFILEIMPORTTIME="1")
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "sqlalchemy" in modules
    assert "jinja2" not in modules
