"""Ledger entries. Each is signed, and contains the production state that results from it."""

import json
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from oddmill.base_model import FrozenModel, stored_as
from oddmill.errors import IntegrityError, StateError
from oddmill.io.files import hash_bytes
from oddmill.registry.ledger.details import (
    ApprovalDetails,
    BatchDetails,
    ContractDetails,
    Details,
    LabelDetails,
    ReasonDetails,
    Registration,
    RollbackDetails,
    VerdictDetails,
)
from oddmill.registry.ledger.signing import is_signature_valid

ENTRY_FORMAT_VERSION = 1
GENESIS_DIGEST = "0" * 64

type EntryKind = Literal[
    "enrol",
    "contract",
    "batch",
    "label",
    "register",
    "verdict",
    "promote",
    "approve",
    "rollback",
    "retire",
]


class State(FrozenModel):
    """The production state of one segment.

    Attributes:
        champion_entry_seq: The entry that installed the champion.
        pending_approval_seq: The entry that awaits approval.
        baseline_version: The last manually chosen version, or else the first champion.
        latest: The newest registered version.
        held: The ids of the held batches.
    """

    champion: int | None = None
    champion_entry_seq: int | None = stored_as("reign", None)
    challenger: int | None = None
    pending_approval_seq: int | None = stored_as("awaits", None)
    baseline_version: int | None = stored_as("anchor", None)
    latest: int | None = None
    held: list[str] = []

    def replace(self, **changes: Any) -> State:
        return self.model_copy(update=changes)


class _BodyBase(FrozenModel):
    """The signed fields. `model` is the segment, and is empty for the pooled detector."""

    format: int = ENTRY_FORMAT_VERSION
    seq: int
    previous: str
    at: str
    model: str
    subject: str
    actor: str
    key: str
    state: State


class EnrollmentBody(_BodyBase):
    kind: Literal["enrol"]
    details: Details


class ContractBody(_BodyBase):
    kind: Literal["contract"]
    details: ContractDetails


class BatchBody(_BodyBase):
    kind: Literal["batch"]
    details: BatchDetails


class LabelBody(_BodyBase):
    kind: Literal["label"]
    details: LabelDetails


class RegistrationBody(_BodyBase):
    kind: Literal["register"]
    details: Registration


class VerdictBody(_BodyBase):
    kind: Literal["verdict", "promote"]
    details: VerdictDetails


class ApprovalBody(_BodyBase):
    kind: Literal["approve"]
    details: ApprovalDetails


class RollbackBody(_BodyBase):
    kind: Literal["rollback"]
    details: RollbackDetails


class RetirementBody(_BodyBase):
    kind: Literal["retire"]
    details: ReasonDetails


type EntryBody = (
    EnrollmentBody
    | ContractBody
    | BatchBody
    | LabelBody
    | RegistrationBody
    | VerdictBody
    | ApprovalBody
    | RollbackBody
    | RetirementBody
)


@cache
def _get_body_adapter() -> TypeAdapter[EntryBody]:
    return TypeAdapter(Annotated[EntryBody, Field(discriminator="kind")])


def parse_body(fields: dict[str, Any]) -> EntryBody:
    """Return the body of the class that `fields["kind"]` selects."""
    return _get_body_adapter().validate_python(fields)


@dataclass(frozen=True)
class Change:
    """An entry to append. If `state` is None, the production state is unchanged."""

    kind: EntryKind
    subject: str | int
    details: Details = field(default_factory=Details)
    state: State | None = None


@dataclass(frozen=True)
class Entry:
    """`content` is the canonical JSON of the body, exactly as it was signed."""

    seq: int
    content: bytes
    digest: str
    signature: str

    @cached_property
    def body(self) -> EntryBody:
        """The parsed body.

        Raises:
            IntegrityError: The digest, signature or sequence number does not match.
            StateError: The entry has a newer format.
        """
        if hash_bytes(self.content) != self.digest:
            raise IntegrityError(
                f"ledger entry {self.seq} was altered: its digest does not match",
                code="altered_entry",
            )
        try:
            stored = json.loads(self.content)
            if not is_signature_valid(self.content, self.signature, stored["key"]):
                raise IntegrityError(
                    f"ledger entry {self.seq} was altered: its signature does not match",
                    code="invalid_signature",
                )
            if stored["format"] != ENTRY_FORMAT_VERSION:
                raise StateError(
                    f"ledger entry {self.seq} has format {stored['format']}; it needs a newer"
                    " oddmill",
                    code="unsupported_format",
                )
            body = parse_body(stored)
        except ValueError, KeyError, TypeError, ValidationError:
            raise IntegrityError(
                f"ledger entry {self.seq} was altered: it cannot be parsed", code="altered_entry"
            ) from None
        if body.seq != self.seq:
            raise IntegrityError(
                f"ledger entry {body.seq} was moved to position {self.seq}", code="moved_entry"
            )
        return body

    def get_details[D: Details](self, details_class: type[D]) -> D:
        """Return the details of an entry that was looked up by its kind.

        Raises:
            IntegrityError: The signed body is of another kind than the indexed column says.
        """
        if not isinstance(self.body.details, details_class):
            raise IntegrityError(
                f"ledger entry {self.seq} was altered: it is indexed under another kind",
                code="altered_entry",
            )
        return self.body.details


class LedgerHead(FrozenModel):
    """The last entry's number and digest, signed so that an older head cannot be forged."""

    seq: int = 0
    digest: str = GENESIS_DIGEST
    key: str = ""
    signature: str = ""

    @property
    def message(self) -> bytes:
        return f"oddmill ledger head {self.seq} {self.digest}".encode()

    @property
    def has_valid_signature(self) -> bool:
        return self == LedgerHead() or is_signature_valid(self.message, self.signature, self.key)

    def matches_entry(self, entry: Entry | None) -> bool:
        """Return whether this is the head of `entry`, and has the same signer."""
        if entry is None:
            return self.seq == 0
        return (self.seq, self.digest, self.key) == (entry.seq, entry.digest, entry.body.key)
