"""The `details` of each kind of ledger entry."""

from typing import Any, Literal

from pydantic import ConfigDict

from oddmill.base_model import FrozenModel, omit_if_default
from oddmill.dataset.snapshot import Partition
from oddmill.registry.ledger.evidence import Evidence, GateAction, Verdict

type BatchStatus = Literal["admitted", "held", "accepted", "excluded"]
type VerdictAction = GateAction | Literal["await approval"]


class Details(FrozenModel):
    """Unknown keys are preserved, since a later release may add some within the same format."""

    model_config = ConfigDict(extra="allow")

    def to_json(self) -> dict[str, Any]:
        """Return the keys that were stored, without the defaults of the others."""
        return self.model_dump(mode="json", exclude_unset=True)


class ReasonDetails(Details):
    """The reason that a user or the pipeline gave."""

    reason: str = ""


class ContractDetails(ReasonDetails):
    changes: list[str] = []


class BatchDetails(ReasonDetails):
    """A decision on a batch, or on one `site`'s share of it.

    Attributes:
        code: For a held batch, the check that held it.
        partitions: The SHA-256 of each partition that the decision covers.
        rollback: The sequence number of the rollback that held it.
    """

    origin: str
    rows: int
    partitions: list[str]
    status: BatchStatus
    code: str | None = omit_if_default(None)
    site: str | None = omit_if_default(None)
    rollback: int | None = omit_if_default(None)


class LabelDetails(ReasonDetails):
    """`types` counts the labelled anomalies by type, and `partition` stores the labels."""

    rows: int
    anomalies: int
    types: dict[str, int] = {}
    partition: Partition


class Registration(Details):
    """A registered version. `files` gives the SHA-256 of each file below `path`.

    The other digests cover the scorer, its graphs alone, its data, its settings and its code.
    """

    name: str
    path: str
    files: dict[str, str]
    candidate: str
    scorer: str
    detector: str
    data: str
    settings: str
    code: str
    mlflow_run: str
    prefect_run: str | None


class SuccessionDetails(ReasonDetails):
    """The `champion` before this entry, and the sequence number of the entry that it `follows`."""

    champion: int | None
    follows: int | None = None


class VerdictDetails(SuccessionDetails):
    """The gate's `verdict`, and the `action` taken. An `override` is a promotion against it."""

    action: VerdictAction
    override: bool = False
    policy: dict[str, Any]
    verdict: Verdict
    evidence: Evidence


class ApprovalDetails(SuccessionDetails):
    """`request` is the sequence number of the entry that awaited approval."""

    request: int


class RollbackDetails(SuccessionDetails):
    """With `to_pooled`, the segment has no champion afterwards."""

    champion: int
    to_pooled: bool = omit_if_default(False)
