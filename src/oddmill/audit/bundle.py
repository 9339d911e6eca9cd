"""The audit bundle: a zip file whose every member is named in a signed in-toto statement."""

import base64
import hashlib
import json
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from oddmill.audit.lineage import DECISION_KINDS, get_version_lineage
from oddmill.audit.verification_report import VerificationReport
from oddmill.errors import IntegrityError, StateError
from oddmill.io.files import atomic_write, encode_canonical_json, encode_json, hash_bytes
from oddmill.registry.data_versions import get_verified_copy
from oddmill.registry.ledger.details import RollbackDetails
from oddmill.registry.ledger.entries import Entry
from oddmill.registry.ledger.signing import compute_key_fingerprint, is_signature_valid
from oddmill.registry.versions import RECORD_DIRECTORY, Version, VersionRegistry

ENVELOPE_FILE = "statement.dsse.json"
LEDGER_FILE = "ledger.json"

_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_MAX_JSON_BYTES = 256 << 20


def export_bundle(versions: VersionRegistry, number: int, path: Path, with_rows: bool) -> None:
    """Write the signed bundle of version `number` to `path`.

    The data and the scorer, which stores training rows, are included only if `with_rows` is set.
    """
    # This imports Jinja, which `verify` does not need.
    from oddmill.audit.model_card import render_model_card

    version = versions.get_active_version(number)
    actor = versions.ledger.actor
    version.verify_scorer_files()
    lineage = get_version_lineage(versions, number)
    members = {
        "model-card.html": render_model_card(version, lineage),
        "lineage.json": encode_json(lineage),
        LEDGER_FILE: encode_json(
            [_serialize_entry(entry) for entry in _find_related_entries(versions, version)]
        ),
    }
    members |= {
        f"model/{f}": version.read_file(f)
        for f in version.registration.files
        if with_rows or f.startswith(RECORD_DIRECTORY)
    }
    data_files = {
        f"data/{file.file_name}": file
        for file in version.read_admitted_data().stored_files
        if with_rows
    }
    data_paths = {
        name: get_verified_copy(versions.project, file) for name, file in data_files.items()
    }

    head = versions.ledger.read_database_head()
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [
            {"name": lineage["model"]["uri"], "digest": {"sha256": version.registration.scorer}}
        ],
        "predicateType": "urn:oddmill:audit-bundle:1",
        "predicate": {
            "version": number,
            "exporter": {"actor": actor.name, "key": actor.public_key},
            "ledger": {"entries": head.seq, "head": head.digest},
            "files": {name: hash_bytes(content) for name, content in members.items()}
            | {name: file.sha256 for name, file in data_files.items()},
        },
    }
    payload = encode_canonical_json(statement)
    members[ENVELOPE_FILE] = encode_json(
        {
            "payloadType": _PAYLOAD_TYPE,
            "payload": base64.b64encode(payload).decode(),
            "signatures": [
                {
                    "keyid": compute_key_fingerprint(actor.public_key),
                    "sig": actor.sign(_encode_for_signing(payload)),
                }
            ],
        }
    )
    with (
        atomic_write(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as bundle,
    ):
        for name, content in members.items():
            bundle.writestr(name, content)
        for name, data_path in data_paths.items():
            bundle.write(data_path, name, zipfile.ZIP_STORED)


def verify_bundle(path: Path, trusted: Collection[str]) -> VerificationReport:
    """Verify the bundle at `path`, without a project, the network or extraction to disk.

    If `trusted` is not empty, it has the public keys of the accepted exporters.
    """
    report = VerificationReport()
    try:
        with zipfile.ZipFile(path) as bundle:
            statement = _read_statement(bundle, trusted, report)
            _check_members(bundle, statement["predicate"]["files"], report)
            if not report.problems:
                _check_ledger_excerpt(_read_json_member(bundle, LEDGER_FILE), statement, report)
    except IntegrityError as error:
        report.add_error(error)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        NotImplementedError,
        RuntimeError,
        KeyError,
        IndexError,
        TypeError,
        ValueError,
    ) as error:
        report.add_problem("invalid_bundle", f"{path} is damaged or is not a bundle: {error}")
    return report


def _encode_for_signing(payload: bytes) -> bytes:
    """Return DSSE's pre-authentication encoding."""
    return b"DSSEv1 %d %s %d %s" % (
        len(_PAYLOAD_TYPE),
        _PAYLOAD_TYPE.encode(),
        len(payload),
        payload,
    )


def _serialize_entry(entry: Entry) -> dict[str, Any]:
    return {
        "seq": entry.body.seq,
        "content": entry.content.decode(),
        "digest": entry.digest,
        "signature": entry.signature,
    }


def _find_related_entries(versions: VersionRegistry, version: Version) -> list[Entry]:
    """Return the entries on `version` and its batches, and their signers' enrolments."""
    ledger = versions.for_segment(version.segment).ledger
    pooled_ledger = versions.for_segment("").ledger
    entries = ledger.find_entries("register", *DECISION_KINDS, subject=version.number)
    entries += [
        e
        for e in ledger.find_entries("rollback")
        if e.get_details(RollbackDetails).champion == version.number
    ]
    entries += pooled_ledger.find_entries_by_subjects(
        (check["id"] for check in version.read_record("validation")), "batch"
    )
    for key in {entry.body.key for entry in entries}:
        entries += pooled_ledger.find_entries("enrol", subject=compute_key_fingerprint(key))
    return sorted(set(entries), key=lambda entry: entry.seq)


def _read_json_member(bundle: zipfile.ZipFile, name: str) -> Any:
    if bundle.getinfo(name).file_size > _MAX_JSON_BYTES:
        raise StateError(
            f"{name} in the bundle is over {_MAX_JSON_BYTES >> 20} MB", code="limit_exceeded"
        )
    return json.loads(bundle.read(name))


def _read_statement(
    bundle: zipfile.ZipFile, trusted: Collection[str], report: VerificationReport
) -> dict[str, Any]:
    envelope = _read_json_member(bundle, ENVELOPE_FILE)
    payload = base64.b64decode(envelope["payload"], validate=True)
    statement = json.loads(payload)
    actor, key = (statement["predicate"]["exporter"][field] for field in ("actor", "key"))
    if envelope["payloadType"] != _PAYLOAD_TYPE or not is_signature_valid(
        _encode_for_signing(payload), envelope["signatures"][0]["sig"], key
    ):
        raise IntegrityError(
            f"{ENVELOPE_FILE} was altered: its signature does not match", code="invalid_signature"
        )
    signer = f"{actor} with the key {compute_key_fingerprint(key)}"
    if trusted and key not in trusted:
        raise IntegrityError(
            f"the bundle is signed by {signer}, which is not among those given",
            code="untrusted_key",
        )
    report.notes.append(
        f"It describes {statement['subject'][0]['name']}, and was exported by {signer}."
    )
    if not trusted:
        report.notes.append(
            "That key came with the bundle. Pass the expected key with --key to authenticate the"
            " exporter."
        )
    report.head = statement["predicate"]["ledger"]["head"]
    return statement


def _check_members(
    bundle: zipfile.ZipFile, files: dict[str, str], report: VerificationReport
) -> None:
    member_names = [name for name in bundle.namelist() if not name.endswith("/")]
    for name in files:
        if name not in member_names:
            report.add_problem("missing_file", f"{name} was removed from the bundle")
    for name in dict.fromkeys(member_names):
        if member_names.count(name) > 1 or name not in (*files, ENVELOPE_FILE):
            report.add_problem("unexpected_file", f"{name} was added to the bundle")
        elif name != ENVELOPE_FILE:
            report.files += 1
            with bundle.open(name) as member:
                if hashlib.file_digest(member, "sha256").hexdigest() != files[name]:  # type: ignore[call-overload]
                    report.add_problem("altered_file", f"{name} was altered")


def _check_ledger_excerpt(
    serialized_entries: list[dict[str, Any]], statement: dict[str, Any], report: VerificationReport
) -> None:
    """Check the model files against the signed registration, which the exporter cannot forge."""
    bodies = [
        Entry(e["seq"], e["content"].encode(), e["digest"], e["signature"]).body
        for e in serialized_entries
    ]
    report.entries = len(bodies)
    report.signers = {body.key: body.actor for body in bodies}
    registration = [body.details for body in bodies if body.kind == "register"][0]  # noqa: RUF015
    if registration.scorer != statement["subject"][0]["digest"]["sha256"]:
        report.add_problem(
            "unregistered_content", "the statement names another scorer than the ledger registered"
        )
    for name, digest in statement["predicate"]["files"].items():
        if (
            name.startswith("model/")
            and registration.files.get(name.removeprefix("model/")) != digest
        ):
            report.add_problem(
                "unregistered_content", f"{name} is not the file that the ledger registered"
            )
