"""Verifies the ledger's digests, signatures, hash chain and head."""

from collections.abc import Collection
from contextlib import suppress

from oddmill.audit.verification_report import VerificationReport
from oddmill.errors import IntegrityError, StateError
from oddmill.registry.ledger.entries import GENESIS_DIGEST, Entry, LedgerHead
from oddmill.registry.ledger.signing import compute_key_fingerprint
from oddmill.registry.ledger.store import Ledger


def verify_ledger(
    ledger: Ledger, report: VerificationReport, head: str | None, trusted: Collection[str]
) -> list[Entry]:
    """Add the ledger's problems to `report`, and return the intact entries.

    `head` is a digest that the chain must contain. If `trusted` is not empty, it has the only
    public keys that may sign.
    """
    intact: list[Entry] = []
    enrolled: set[tuple[str, str]] = set()
    expected_seq = 1
    previous_digest = GENESIS_DIGEST
    rows = ledger.read_unverified_rows()
    for entry, row in rows:
        if entry.seq != expected_seq:
            span = (
                f"entries {expected_seq} to {entry.seq - 1} were"
                if entry.seq > expected_seq + 1
                else f"entry {expected_seq} was"
            )
            report.add_problem("missing_entry", f"ledger {span} removed")
        try:
            body = entry.body
        except IntegrityError as error:
            report.add_error(error)
        else:
            intact.append(entry)
            if body.previous != previous_digest and entry.seq == expected_seq:
                report.add_problem(
                    "broken_chain",
                    f"ledger entry {entry.seq} does not follow from the entry before it",
                )
            for column in ("at", "model", "kind", "subject"):
                if getattr(row, column) != getattr(body, column):
                    report.add_problem(
                        "altered_entry",
                        f"ledger entry {entry.seq} was altered: its column {column!r} differs from"
                        " what was signed",
                    )
            if body.kind != "enrol" and (body.key, body.actor) not in enrolled:
                report.add_problem(
                    "unenrolled_key",
                    f"ledger entry {entry.seq} is signed by a key that is not enrolled for"
                    f" {body.actor}",
                )
            enrolled.add((body.key, body.actor))
            report.signers[body.key] = body.actor
        expected_seq = entry.seq + 1
        previous_digest = entry.digest
    report.entries = len(rows)
    report.head = previous_digest if rows else None

    for key, actor in report.signers.items():
        if trusted and key not in trusted:
            report.add_problem(
                "untrusted_key",
                f"{actor} has signed with the key {compute_key_fingerprint(key)}, which is not"
                " among those given",
            )
    if head:
        _check_expected_head(intact, report, head)
    _check_stored_heads(ledger, report, restore=bool(head and head == report.head))
    return intact


def _check_expected_head(intact: list[Entry], report: VerificationReport, head: str) -> None:
    seq = next((entry.seq for entry in intact if entry.digest == head), None)
    if seq is None:
        report.add_problem(
            "unknown_head",
            f"no entry has the digest {head}: the ledger was truncated or rewritten since",
        )
    else:
        report.notes.append(f"The given head is entry {seq} of {report.entries}.")


def _check_stored_heads(ledger: Ledger, report: VerificationReport, restore: bool) -> None:
    try:
        if restore and not report.problems and not ledger.head_file.exists():
            ledger.repair_head()
        ledger.verify_head()
        is_outdated = ledger.read_database_head() not in (LedgerHead(), ledger.read_head_file())
    except IntegrityError as error:
        report.add_error(error)
        return
    if is_outdated and not report.problems:
        # An auditor's copy may be read-only, and an outdated head file is harmless.
        with suppress(OSError, StateError):
            ledger.repair_head()
