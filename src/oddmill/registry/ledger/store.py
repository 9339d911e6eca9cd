"""The ledger: an append-only, hash-chained, signed SQL table that defines production state."""

from collections.abc import Callable, Iterable
from copy import copy
from datetime import UTC, datetime
from functools import cached_property
from itertools import batched
from typing import Any

import sqlalchemy as sa
from pydantic import ValidationError

from oddmill.errors import IntegrityError, StateError
from oddmill.io.files import encode_canonical_json, hash_bytes, write_bytes
from oddmill.project.context import Project
from oddmill.registry.ledger import tables
from oddmill.registry.ledger.database import LedgerDatabase
from oddmill.registry.ledger.entries import Change, Entry, EntryKind, LedgerHead, State, parse_body
from oddmill.registry.ledger.signing import Actor, compute_key_fingerprint

_columns = tables.entries.c
_LAST_SEQ = sa.select(sa.func.max(_columns.seq)).correlate(None).scalar_subquery()
_DATABASE_HEAD_NAME = "the head in the ledger's database"
_MAX_QUERY_PARAMETERS = 10_000


def format_timestamp(time: datetime) -> str:
    """Format `time` in UTC and at a fixed width, so that timestamps sort as text."""
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Ledger:
    """The entries of one `segment`. An entry is verified when its body is read."""

    def __init__(self, project: Project, segment: str = "") -> None:
        self.project = project
        self.segment = segment
        self.database = LedgerDatabase.from_project(project)
        self.head_file = project.paths.ledger / "head.json"
        self._segment_filter: Any = _columns.model == segment

    def for_segment(self, segment: str) -> Ledger:
        """Return a view of this ledger for `segment`, or for the pooled detector with ""."""
        ledger = copy(self)
        ledger.segment = segment
        ledger._segment_filter = _columns.model == segment
        return ledger

    @property
    def all_segments(self) -> Ledger:
        """A view for reading the entries of every segment."""
        ledger = copy(self)
        ledger._segment_filter = sa.true()
        return ledger

    @cached_property
    def actor(self) -> Actor:
        return Actor.from_environment()

    def get_state(self) -> State:
        """Return the production state. Raises `IntegrityError` if the ledger was truncated."""
        last = self.get_last_entry()
        return last.body.state if last else State()

    def get_states(self) -> dict[str, State]:
        """Return the state of each segment that has an entry, and the pooled one under ""."""
        self.verify_head()
        last = sa.select(sa.func.max(_columns.seq)).group_by(_columns.model).correlate(None)
        rows = self._select(sa.select(tables.entries).where(_columns.seq.in_(last)))
        bodies = sorted((_make_entry(row).body for row in rows), key=lambda body: body.model)
        return {"": State()} | {body.model: body.state for body in bodies}

    def get_version_segment(self, version: int) -> str | None:
        """Return the segment of `version`, or None. Numbers are unique across segments."""
        query = sa.select(_columns.model).where(
            _columns.subject == str(version), _columns.kind == "register"
        )
        # Only a query that filters by segment can use an index.
        rows = self._select(query.where(_columns.model == self.segment)) or self._select(query)
        return rows[0].model if rows else None

    def get_last_entry(self) -> Entry | None:
        self.verify_head()
        return next(iter(self.find_entries(limit=1)), None)

    def get_entry(self, seq: int) -> Entry:
        """Return entry `seq` of any segment. Raises `IntegrityError` if it is missing."""
        rows = self._select(sa.select(tables.entries).where(_columns.seq == seq))
        if not rows:
            raise IntegrityError(f"ledger entry {seq} was removed", code="missing_entry")
        return _make_entry(rows[0])

    def find_entries(
        self, *kinds: EntryKind, subject: str | int | None = None, limit: int | None = None
    ) -> list[Entry]:
        """Return this segment's entries, newest first, filtered by any `kinds` and `subject`."""
        query = sa.select(tables.entries).where(self._segment_filter)
        if kinds:
            query = query.where(_columns.kind.in_(kinds))
        if subject is not None:
            query = query.where(_columns.subject == str(subject))
        return [
            _make_entry(row)
            for row in self._select(query.order_by(_columns.seq.desc()).limit(limit))
        ]

    def find_entries_by_subjects(
        self, subjects: Iterable[str | int], *kinds: EntryKind
    ) -> list[Entry]:
        """Return the entries of `kinds` on any of `subjects`, oldest first."""
        query = sa.select(tables.entries).where(self._segment_filter, _columns.kind.in_(kinds))
        chunks = batched(map(str, subjects), _MAX_QUERY_PARAMETERS, strict=False)
        rows = (
            row
            for chunk in chunks
            for row in self._select(query.where(_columns.subject.in_(chunk)))
        )
        # With ORDER BY, SQLite would scan the whole table rather than use the subjects' index.
        return sorted(map(_make_entry, rows), key=lambda entry: entry.seq)

    def find_entries_after(self, seq: int) -> list[Entry]:
        """Return this segment's entries after entry `seq`, oldest first."""
        query = sa.select(tables.entries).where(self._segment_filter, _columns.seq > seq)
        return [_make_entry(row) for row in self._select(query.order_by(_columns.seq))]

    def list_subjects(self, kind: EntryKind) -> list[str]:
        query = sa.select(_columns.subject).where(self._segment_filter, _columns.kind == kind)
        return [row.subject for row in self._select(query)]

    def get_entry_as_of(self, time: datetime) -> Entry | None:
        """Return this segment's last entry at or before `time`."""
        query = sa.select(tables.entries).where(
            self._segment_filter, _columns.at <= format_timestamp(time)
        )
        rows = self._select(query.order_by(_columns.at.desc(), _columns.seq.desc()).limit(1))
        return _make_entry(rows[0]) if rows else None

    def read_unverified_rows(self) -> list[tuple[Entry, Any]]:
        """Return every segment's entries in order, each with its SQL row, without verification."""
        query = sa.select(tables.entries).order_by(_columns.seq)
        return [(_make_entry(row), row) for row in self._select(query)]

    def append_entry(self, make_change: Callable[[State, int], Change]) -> Entry:
        """Append the result of `make_change(state, seq)`, where `seq` is the new entry's number.

        This is a compare-and-swap: `make_change` runs under the write lock, and may raise to abort.
        """
        key = compute_key_fingerprint(self.actor.public_key)
        pooled_ledger = self.for_segment("")
        self.project.paths.ledger.mkdir(exist_ok=True)
        with self.project.acquire_lock("ledger"):
            # Read before the state, so that a concurrent entry causes a primary key conflict.
            head = self.read_database_head()
            if not self.head_file.exists() and head == LedgerHead():
                self._write_head(head)
            state = self.get_state()
            changes = []
            if not pooled_ledger.find_entries("enrol", subject=key, limit=1):
                changes.append(("", Change("enrol", key, state=pooled_ledger.get_state())))
            change = make_change(state, head.seq + len(changes) + 1)
            self.project.locks.check_still_held()
            with self.database.begin_transaction(write=True) as connection:
                for segment, pending in [*changes, (self.segment, change)]:
                    entry, head = self._insert_entry(connection, segment, pending, state, head)
            self._write_head(head)
        return entry

    def append_change(self, change: Change) -> Entry:
        """Append an entry that does not depend on the state."""
        return self.append_entry(lambda *_: change)

    def read_database_head(self) -> LedgerHead:
        rows = self._select(sa.select(tables.head.c.content))
        return parse_head(rows[0].content, _DATABASE_HEAD_NAME) if rows else LedgerHead()

    def read_head_file(self) -> LedgerHead | None:
        """Return the copy of the head outside the database, if it exists."""
        exists = self.head_file.exists()
        return parse_head(self.head_file.read_bytes(), str(self.head_file)) if exists else None

    def verify_head(self) -> None:
        """Check that the ledger ends where its signed heads say.

        Raises:
            IntegrityError: The ledger was truncated, or a head is missing or altered.
            StateError: The settings name a shared ledger, but the project is not migrated.
        """
        # The file is written last, so if read first it is never ahead of the database.
        file_head = self.read_head_file()
        is_shared = self.project.services.is_shared
        with self.database.begin_transaction() as connection:
            text = connection and connection.scalar(sa.select(tables.head.c.content))
            database_head = parse_head(text, _DATABASE_HEAD_NAME) if text else LedgerHead()
            is_head = _columns.seq.in_([file_head.seq if file_head else 0, _LAST_SEQ])
            rows = (
                connection.execute(sa.select(tables.entries).where(is_head)) if connection else []
            )
            entries = {row.seq: _make_entry(row) for row in rows}
        if is_shared and self.project.paths.ledger_file.exists():
            raise StateError(
                f"{self.project.paths.ledger_file} is an embedded ledger, but services.ledger is"
                " set; `oddmill migrate` moves the project to the shared services",
                code="migration_required",
            )
        if file_head is None and database_head.seq and not (is_shared or self.head_file.exists()):
            raise IntegrityError(
                f"{self.head_file} is missing; `oddmill verify --head DIGEST` restores it, "
                "given the ledger's last digest from another source",
                code="missing_head",
            )
        if file_head and not file_head.matches_entry(entries.get(file_head.seq)):
            raise IntegrityError(
                f"ledger entry {file_head.seq}, which {self.head_file.name} names, was removed or"
                " replaced",
                code="truncated_ledger",
            )
        if not database_head.matches_entry(entries[max(entries)] if entries else None):
            raise IntegrityError(
                f"the ledger does not end with entry {database_head.seq}, as its signed head says",
                code="head_mismatch",
            )

    def repair_head(self) -> None:
        """Rewrite the head file from the database, after a crash left it outdated."""
        with self.project.acquire_lock("ledger"):
            self._write_head(self.read_database_head())

    def advance_head_file(self, head: LedgerHead) -> None:
        """Write `head` to the head file if it is newer than the stored one."""
        if head.seq > (self.read_head_file() or LedgerHead()).seq:
            self._write_head(head)

    def _insert_entry(
        self, connection: Any, segment: str, change: Change, state: State, head: LedgerHead
    ) -> tuple[Entry, LedgerHead]:
        # A clock that was set back must not put an entry before an earlier one.
        previous_time = connection.scalar(sa.select(_columns.at).where(_columns.seq == head.seq))
        body = parse_body(
            {
                "seq": head.seq + 1,
                "previous": head.digest,
                "at": max(format_timestamp(datetime.now(UTC)), previous_time or ""),
                "model": segment,
                "kind": change.kind,
                "subject": str(change.subject),
                "actor": self.actor.name,
                "key": self.actor.public_key,
                "details": change.details,
                "state": change.state or state,
            }
        )
        content = encode_canonical_json(body.model_dump(mode="json"))
        entry = Entry(body.seq, content, hash_bytes(content), self.actor.sign(content))
        indexed_columns = body.model_dump(include={"at", "model", "kind", "subject"})
        connection.execute(tables.entries.insert().values(vars(entry) | indexed_columns))
        head = LedgerHead(seq=entry.seq, digest=entry.digest, key=body.key)
        head = head.model_copy(update={"signature": self.actor.sign(head.message)})
        connection.execute(tables.head.delete())
        connection.execute(
            tables.head.insert().values(seq=head.seq, content=head.model_dump_json())
        )
        return entry, head

    def _write_head(self, head: LedgerHead) -> None:
        write_bytes(self.head_file, head.model_dump_json().encode())

    def _select(self, query: sa.Select) -> list[Any]:
        with self.database.begin_transaction() as connection:
            return list(connection.execute(query)) if connection else []


def _make_entry(row: Any) -> Entry:
    content = row.content.encode() if isinstance(row.content, str) else row.content
    return Entry(row.seq, content, row.digest, row.signature)


def parse_head(content: str | bytes, name: str) -> LedgerHead:
    """Parse and verify a signed head. `name` identifies it in an `IntegrityError`."""
    try:
        head = LedgerHead.model_validate_json(content)
    except ValidationError:
        raise IntegrityError(
            f"{name} was altered: it cannot be parsed", code="altered_head"
        ) from None
    if not head.has_valid_signature:
        raise IntegrityError(
            f"{name} was altered: its signature does not match", code="altered_head"
        )
    return head
