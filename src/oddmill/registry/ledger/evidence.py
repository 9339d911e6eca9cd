"""The gate's input and output. Both are stored in the ledger."""

from typing import Literal

from oddmill.base_model import FrozenModel, omit_if_default, stored_as
from oddmill.training.difference import AurocDifference


class Regression(FrozenModel):
    """A finding that requires a manual decision, from a comparison with `version`."""

    code: Literal["lost_alarms", "lost_labels", "lost_sensitivity", "drift", "rollback"]
    version: int | None
    message: str


class Comparison(FrozenModel):
    """Both models' AUROC on the same rows, and the challenger's minus the champion's."""

    anomalies: int
    challenger: float
    champion: float
    difference: AurocDifference


class Evidence(FrozenModel):
    """The input of the gate.

    Attributes:
        hold_out: The digest of the holdout set.
        uses: The number of verdicts on this holdout set.
        champion_fault: Why the champion could not be scored, if it could not.
        labels: The comparison on labels that no model selected.
        known_anomalies: The comparison on all labels. It can only count against the challenger.
        probes: The comparison on synthetic anomalies.
        alarm_rates: The share of rows that each version flags, including `baseline_version`.
        pooled: The version that a segment's first detector is compared with.
        has_accepted_data: Whether a user accepted a batch that the champion was not trained on.
    """

    challenger: int
    champion: int | None = None
    rows: int = 0
    hold_out: str = ""
    uses: int = 1
    finite: bool = True
    spread: float = 1.0
    export_gap: float = 0.0
    false_alarm_rate: float = 0.01
    dependence: int = omit_if_default(1)
    known_normals: int = 0
    false_alarms: int = 0
    champion_fault: str | None = None
    same_detector: bool = False
    newer_data: bool = False
    changed_settings: bool = False
    labels: Comparison | None = None
    known_anomalies: Comparison | None = None
    probes: Comparison | None = None
    baseline_version: int | None = stored_as("anchor", None)
    alarm_rates: dict[str, float] = {}
    pooled: int | None = omit_if_default(None)
    changed_method: bool = omit_if_default(False)
    has_accepted_data: bool = omit_if_default(False)
    champion_over_budget: bool = omit_if_default(False)
    regressions: list[Regression] = omit_if_default([])


class GateCheck(FrozenModel):
    """A sanity check. `failure` is the message that applies if it has not `passed`."""

    name: str
    passed: bool
    failure: str


type GateAction = Literal["reject", "promote", "keep", "hold"]


class Verdict(FrozenModel):
    """`code` names the rule that decided, and is empty in entries of format 1's first release."""

    action: GateAction
    code: str = ""
    reason: str
    checks: list[GateCheck]
