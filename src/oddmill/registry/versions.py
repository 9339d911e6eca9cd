"""Registered versions. They are looked up in the ledger, and their files are verified on read."""

import json
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oddmill.dataset.snapshot import AdmittedDataset
from oddmill.errors import StateError
from oddmill.io.columns import format_names
from oddmill.io.files import read_verified_bytes
from oddmill.project.context import Project
from oddmill.project.paths import safe_join
from oddmill.registry.ledger.details import Registration
from oddmill.registry.ledger.entries import Entry, State
from oddmill.registry.ledger.store import Ledger

if TYPE_CHECKING:
    from oddmill.inference.router import ScorerRouter
    from oddmill.inference.scorer import Scorer

SCORER_DIRECTORY = "artifacts/scorer"
RECORD_DIRECTORY = "record"


@dataclass(frozen=True)
class Version:
    """A registered version, with the ledger `entry` that registered it."""

    number: int
    entry: Entry
    registration: Registration
    project: Project

    @property
    def segment(self) -> str:
        """The value of the `per` column that it serves, or "" for the pooled detector."""
        return self.entry.body.model

    @property
    def directory(self) -> Path:
        """Its local directory. In a shared project, files are downloaded on first use."""
        return safe_join(self.project.root, self.registration.path)

    def read_file(self, file: str) -> bytes:
        """Return the content of `file`. Raises `IntegrityError` if it is missing or altered."""
        path = safe_join(self.directory, file)
        digest = self.registration.files[file]
        if not path.exists() and self.project.storage:
            self.project.storage.download_file(f"{self.registration.path}/{file}", path, digest)
        return read_verified_bytes(path, digest)

    def read_record(self, name: str) -> Any:
        """Return the parsed JSON file `name` of the version's record."""
        return json.loads(self.read_file(f"{RECORD_DIRECTORY}/{name}.json"))

    def read_admitted_data(self) -> AdmittedDataset:
        """Return the dataset that it was trained on."""
        return AdmittedDataset.model_validate(self.read_record("data"))

    def verify_scorer_files(self) -> None:
        """Raise `IntegrityError` if a file of the scorer is missing or altered."""
        for file in self.registration.files:
            if file.startswith(SCORER_DIRECTORY):
                self.read_file(file)

    def load_scorer(self) -> Scorer:
        from oddmill.inference.scorer import Scorer

        if self.project.services.is_shared:
            self.verify_scorer_files()
        return Scorer.from_directory(
            self.directory / SCORER_DIRECTORY, self.registration.scorer, self.number
        )


def is_compatible_with_pooled(scorer: Scorer, pooled: Scorer) -> bool:
    """Return whether a segment's `scorer` can score rows that were parsed for `pooled`."""
    schema = scorer.manifest.table
    pooled_schema = pooled.manifest.table
    return (
        schema.per == pooled_schema.per
        and schema.modality == pooled_schema.modality
        and schema.features.items() <= pooled_schema.features.items()
    )


class VersionRegistry:
    """The versions of one segment. Lookups by number find those of any segment."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.ledger = Ledger(project)

    def for_segment(self, segment: str) -> VersionRegistry:
        """Return the registry of `segment`, or of the pooled detector for ""."""
        registry = copy(self)
        registry.ledger = self.ledger.for_segment(segment)
        return registry

    def get_segment_states(self) -> dict[str, State]:
        """Return the state of each segment that has had its own detector."""
        return {segment: state for segment, state in self.ledger.get_states().items() if segment}

    def resolve_segment(self, segment: str | None) -> VersionRegistry:
        """As `for_segment`, for user input. Raises `StateError` if the segment is unknown."""
        if segment is None:
            return self.for_segment("")
        from oddmill.io.strings import normalize_category

        name = normalize_category(segment) or ""
        if name and name not in (states := self.get_segment_states()):
            hint = f"those with one are {format_names(states)}" if states else "see `data.per`"
            raise StateError(
                f"site {segment!r} has no detector of its own; {hint}", code="unknown_segment"
            )
        return self.for_segment(name)

    def for_version(self, number: int | None) -> VersionRegistry:
        """Return the registry of the segment that has version `number`, or else this one."""
        segment = None if number is None else self.ledger.get_version_segment(number)
        return self if segment is None else self.for_segment(segment)

    def get_version(self, number: int) -> Version:
        """Return version `number`. Raises `StateError` if there is none."""
        entries = self.ledger.find_entries("register", subject=number, limit=1)
        entries = entries or self.for_version(number).ledger.find_entries(
            "register", subject=number, limit=1
        )
        if not entries:
            latest = self.get_latest_number()
            hint = f"the latest is {latest}" if latest else "`oddmill run` creates the first"
            raise StateError(f"there is no version {number}; {hint}", code="unknown_version")
        return self.get_version_from_entry(entries[0])

    def get_latest_number(self) -> int:
        """Return the highest version number of any segment, or 0."""
        return max(state.latest or 0 for state in self.ledger.get_states().values())

    def list_active_numbers(self) -> list[int]:
        """Return the numbers of the versions that are not retired, newest first."""
        numbers = set(self.ledger.list_subjects("register")) - set(
            self.ledger.list_subjects("retire")
        )
        return sorted(map(int, numbers), reverse=True)

    def is_retired(self, number: int) -> bool:
        return bool(self.for_version(number).ledger.find_entries("retire", subject=number, limit=1))

    def get_active_version(self, number: int | None = None) -> Version:
        """Return version `number`, by default the champion.

        Raises:
            StateError: The version is unknown or retired, or there is no champion.
        """
        champion = self.ledger.get_state().champion
        number = champion if number is None else number
        if number is None:
            raise StateError(
                f"{self.project.root} has no champion yet; see `oddmill status`", code="no_champion"
            )
        if number != champion and self.is_retired(number):
            raise StateError(f"version {number} is retired", code="retired_version")
        return self.get_version(number)

    def load_scorer(self, number: int | None = None) -> Scorer:
        return self.get_active_version(number).load_scorer()

    def load_router(self) -> ScorerRouter:
        """Return a router over the pooled champion and each compatible segment champion."""
        from oddmill.inference.router import ScorerRouter

        pooled = self.load_scorer()
        column = pooled.manifest.table.per
        states = self.get_segment_states() if column else {}
        scorers = {
            segment: self.for_segment(segment).load_scorer()
            for segment, state in states.items()
            if state.champion
        }
        return ScorerRouter(
            pooled,
            {
                segment: scorer
                for segment, scorer in scorers.items()
                if is_compatible_with_pooled(scorer, pooled)
            },
            column,
        )

    def get_version_from_entry(self, entry: Entry) -> Version:
        registration = entry.get_details(Registration)
        return Version(int(entry.body.subject), entry, registration, self.project)
