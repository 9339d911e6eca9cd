"""The results of a training run, as they are stored and displayed."""

from pydantic import Field
from tabulate import tabulate

from oddmill.base_model import FrozenModel, omit_if_default
from oddmill.inference.manifest import BackboneMetadata


class CandidateResult(FrozenModel):
    """One leaderboard row: the AUROC of the held-out normal rows against each set of anomalies.

    Attributes:
        labels: Against the labelled anomalies, if there are enough.
        probes: Against all synthetic anomalies.
        families: Against each family of synthetic anomalies.
    """

    name: str
    labels: float | None
    probes: float
    families: dict[str, float]

    def get_metrics(self) -> dict[str, float]:
        """Return the AUROC values by MLflow metric name."""
        aurocs = {"labels": self.labels, "probes": self.probes}
        aurocs |= {f"probes_{family}": value for family, value in self.families.items()}
        return {f"auroc_{name}": value for name, value in aurocs.items() if value is not None}


class Leaderboard(FrozenModel):
    """The ranked candidates and the winner.

    Attributes:
        basis: What the ranking uses: "labels", or "probes" for synthetic anomalies.
        rows: The number of held-out normal rows.
        anomalies: The number of held-out labelled anomalies.
        probes: The number of synthetic anomalies.
        standings: The results, best first.
        failures: The error message of each failed candidate.
        skipped: The candidates that exceeded `training.budget`.
        why: The reason for selecting `winner`.
        unit: The modality's plural noun for rows.
    """

    basis: str
    rows: int
    anomalies: int
    probes: int
    standings: list[CandidateResult]
    failures: dict[str, str]
    skipped: list[str]
    winner: str
    why: str
    unit: str = omit_if_default("rows")

    def get_displayed_results(self) -> list[CandidateResult]:
        """Return every trained candidate, and of the blends only the best and the winner."""
        blend_names = [
            result.name for result in self.standings if result.name.startswith("default & ")
        ]
        return [
            result
            for result in self.standings
            if result.name not in blend_names[1:] or result.name == self.winner
        ]

    def __str__(self) -> str:
        has_labels = self.basis == "labels"
        table_rows = []
        for result in self.get_displayed_results():
            name = f"{result.name} *" if result.name == self.winner else result.name
            aurocs = [result.labels or 0, result.probes] if has_labels else [result.probes]
            table_rows.append([name, *(100 * auroc for auroc in aurocs)])
        headers = ["candidate", "labels", "probes"] if has_labels else ["candidate", "probes"]
        anomalies = f"{self.probes:,} probes (synthetic anomalies)"
        if has_labels:
            anomalies = f"{self.anomalies:,} known anomalies and {anomalies}"
        lines = [
            f"AUROC on {self.rows:,} held-out {self.unit}, against {anomalies}:",
            tabulate(table_rows, headers, floatfmt=".1f"),
        ]
        lines += [f"{name} failed: {reason}" for name, reason in self.failures.items()]
        if self.skipped:
            lines.append(f"A larger training.budget would try {len(self.skipped)} more.")
        return "\n".join([*lines, f"Chose {self.winner}: {self.why}."])


class UnseenTypeResult(FrozenModel):
    """The error rates of one model on an anomaly type that was excluded from its training.

    `apcer` is the false negative rate, `bpcer` the false positive rate, and `acer` their mean.
    """

    type: str
    rows: int
    model: str
    apcer: float
    bpcer: float
    acer: float


class UserTestResult(FrozenModel):
    """The AUROC on the user's test set, and the number of rows of each class."""

    auroc: float
    normal: int
    anomalous: int

    def __str__(self) -> str:
        return (
            f"AUROC on the held-out test directory is {100 * self.auroc:.1f}"
            f" ({self.normal:,} normal and {self.anomalous:,} anomalous)."
        )


class RecurringPattern(FrozenModel):
    """Outlying rows that were learned as normal. `example_hashes` are some of their hashes."""

    id: str
    share: float
    description: str
    example_hashes: list[str] = Field(repr=False)


class Evaluation(FrozenModel):
    """The record of a training run.

    Attributes:
        trimmed_rows: The number of rows that were excluded as contamination.
        borrowed_keys: The split keys of the gate rows that were reassigned to training.
        export_gap: The relative difference between the ONNX and torch scores.
        hidden_types: The results of the leave-one-type-out evaluation.
    """

    leaderboard: Leaderboard
    trained_rows: int
    known_anomalies: int
    trimmed_rows: int
    borrowed_keys: list[str]
    export_gap: float
    hidden_types: list[UnseenTypeResult] = []
    backbone: BackboneMetadata | None = omit_if_default(None)
    notes: list[str] = omit_if_default([])
    test: UserTestResult | None = omit_if_default(None)
    patterns: list[RecurringPattern] = omit_if_default([])

    def format_unseen_type_table(self) -> str:
        """Return `hidden_types` as a text table."""
        return tabulate(
            [
                [
                    result.type,
                    result.rows,
                    result.model,
                    100 * result.apcer,
                    100 * result.bpcer,
                    100 * result.acer,
                ]
                for result in self.hidden_types
            ],
            ["hidden type", "rows", "model", "APCER %", "BPCER %", "ACER %"],
            floatfmt=".1f",
        )
