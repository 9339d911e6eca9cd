"""Simulates nightly retraining on real tables, with incidents, drift, labels and rollbacks.

    python benchmarks/lifecycle.py ADBENCH_DIRECTORY [--tables NAME...] [--seed N]

Each night goes through the real stages, without Prefect and with only the default candidate on at
most 4,000 rows. A simulated operator with the ground truth then resolves every pending decision.
The tables are those of ADBench (Han et al. 2022) that have enough rows.
"""

import argparse
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import iqr
from tqdm import tqdm

from oddmill.labeling.label_files import read_labels
from oddmill.labeling.store import record_labels
from oddmill.pipeline.creation import create_project
from oddmill.pipeline.graph import STAGES
from oddmill.pipeline.run import PipelineRun
from oddmill.project.context import Project
from oddmill.registry.batches import read_batch_checks, resolve_batch
from oddmill.registry.ledger.store import Ledger
from oddmill.registry.promotion import PromotionService
from oddmill.registry.versions import VersionRegistry

TABLES = ("cover", "shuttle", "celeba", "ALOI", "campaign", "http", "smtp")
NIGHT_COUNT = 44
FIRST_ROW_COUNT = 4_000
MAX_NIGHT_ROWS = 1_000
INCIDENT_NIGHTS = (3, 7, 11, 24, 27, 35, 39)
INCIDENT_SHARES = (0.02, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3)
LABELLED_INCIDENT_NIGHTS = (24, 35)
# A third of the continuous columns move by a tenth of a standard deviation on each of these.
DRIFT_NIGHTS = range(13, 23)
SLOW_ATTACK_SHARES = {29: 0.004, 30: 0.008, 31: 0.01, 32: 0.012, 33: 0.015}
# The operator wrongly accepts this night's incident, and rolls back after the next run.
MISTAKE_NIGHT = 39
DETECTED_RECALL = 0.9
TRAINING_SETTINGS = "candidates: [default]\n  max_rows: 4000"
UNLEARNED_RECALL = 0.5


@dataclass
class Attack:
    """`rows` enter the nights, and `test_rows` measure recall."""

    rows: np.ndarray
    test_rows: np.ndarray
    is_detected: bool = False
    is_unlearned: bool = False


@dataclass
class Simulation:
    root: Path
    normal: np.ndarray
    anomalies: np.ndarray
    rng: np.random.Generator
    attacks: list[Attack] = field(default_factory=list)
    attacked_files: set[str] = field(default_factory=set)
    next_row: int = 0

    def __post_init__(self) -> None:
        self.scales = self.normal.std(0)
        self.offset = np.zeros(len(self.scales))
        is_continuous = np.array([len(np.unique(c)) > 50 for c in self.normal[:5_000].T])
        is_drifting = is_continuous & (is_continuous.cumsum() % 3 == 1)
        # A few extreme rows inflate the standard deviation of some columns a hundredfold.
        robust_scales = np.minimum(self.scales, iqr(self.normal, axis=0, scale="normal"))
        self.drift_step = 0.1 * robust_scales * is_drifting
        self.night_rows = min(MAX_NIGHT_ROWS, (len(self.normal) - FIRST_ROW_COUNT) // NIGHT_COUNT)

    @property
    def project(self) -> Project:
        return Project.open(self.root)

    def make_frame(self, rows: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(rows + self.offset).add_prefix("x")

    def make_attack(self) -> Attack:
        """Alternately real anomalies that resemble each other, and rows with two columns moved."""
        if len(self.attacks) % 2 == 0 and len(self.anomalies) >= 600:
            distances = np.abs(self.anomalies - self.rng.choice(self.anomalies))
            nearest = (distances / self.scales.clip(1e-9)).sum(1).argsort()[:600]
            rows = self.rng.permutation(self.anomalies[nearest])
        else:
            rows = self.rng.choice(self.normal, 600)
            columns = self.rng.choice(np.flatnonzero(self.scales), 2, replace=False)
            rows[:, columns] += self.rng.uniform(4, 8, 2) * self.scales[columns]
        attack = Attack(rows[:400], rows[400:])
        attack.is_detected = self.measure_recall(attack) >= DETECTED_RECALL
        self.attacks.append(attack)
        return attack

    def measure_recall(self, attack: Attack) -> float:
        scored = (
            VersionRegistry(self.project).load_scorer().score(self.make_frame(attack.test_rows))
        )
        return scored["is_anomaly"].mean()

    def write_night(self, night: int, row_count: int, attack_rows: np.ndarray) -> pd.DataFrame:
        rows = self.normal[self.next_row :][:row_count].copy()
        rows[: len(attack_rows)] = attack_rows
        frame = self.make_frame(rows).assign(id=self.next_row + np.arange(row_count))
        self.next_row += row_count
        frame.to_csv(self.root / f"nights/{night:02}.csv", index=False)
        if len(attack_rows):
            self.attacked_files.add(f"{night:02}.csv")
        return frame

    def run_stages(self) -> dict:
        """Return the details of the run's verdict, if it reached one."""
        run = PipelineRun(self.project)
        start_seq = Ledger(run.project).read_database_head().seq
        with run.lock_project(), run.tasks.track_run():
            for stage in STAGES:
                run.run_stage_if_stale(stage)
        verdicts = [
            e.body
            for e in Ledger(run.project).find_entries_after(start_seq)
            if e.body.kind == "verdict"
        ]
        return verdicts[-1].details.to_json() if verdicts else {}

    def label_rows(self, frame: pd.DataFrame, label: str) -> None:
        frame.assign(label=label).to_csv(self.root / "labels.csv", index=False)
        labels, _ = read_labels(self.project, self.root / "labels.csv", random=False)
        record_labels(self.project, labels, "")

    def resolve_pending(self, verdict: dict) -> None:
        """Exclude attacked batches if a batch or challenger is held, and approve the rest."""
        checks = read_batch_checks(self.project)
        is_challenger_held = verdict.get("action") == "hold"
        has_learned_attack = False
        for check in checks:
            is_attacked = check.origin in self.attacked_files
            if check.status == "held":
                resolve_batch(
                    self.project, check.id, "excluded" if is_attacked else "accepted", "-"
                )
            elif is_challenger_held and is_attacked and check.status != "excluded":
                resolve_batch(self.project, check.id, "excluded", "-")
                has_learned_attack = True
        if is_challenger_held and not has_learned_attack:
            PromotionService(self.project).promote_version(
                verdict["evidence"]["challenger"], "-", force=True
            )
            for attack in self.attacks:
                attack.is_detected &= self.measure_recall(attack) >= UNLEARNED_RECALL

    def simulate_night(self, night: int, share: float, attack: Attack | None) -> dict:
        self.offset += self.drift_step * (night in DRIFT_NIGHTS)
        attack_row_count = round(share * self.night_rows)
        rows = (
            self.rng.choice(attack.rows, attack_row_count, replace=False)
            if attack
            else self.normal[:0]
        )
        frame = self.write_night(night, self.night_rows, rows)
        verdict = self.run_stages()
        [check] = [c for c in read_batch_checks(self.project) if c.origin == f"{night:02}.csv"]
        if verdict.get("action") == "promote":
            for previous_attack in (
                previous_attack for previous_attack in self.attacks if previous_attack.is_detected
            ):
                previous_attack.is_unlearned |= (
                    self.measure_recall(previous_attack) < UNLEARNED_RECALL
                )
        scored = (
            VersionRegistry(self.project).load_scorer().score(self.make_frame(self.normal[-3_000:]))
        )
        if night in LABELLED_INCIDENT_NIGHTS:
            self.label_rows(frame[:6], f"incident {night}")
        if night == MISTAKE_NIGHT:
            self.simulate_rollback(check.id)
        self.resolve_pending(verdict)
        return {
            "night": night,
            "share": share,
            "detected": bool(attack and attack.is_detected),
            "batch": check.status,
            "verdict": verdict.get("action", ""),
            "false_alarms": scored["is_anomaly"].mean(),
            "reason": check.reasons[0] if check.status == "held" else verdict.get("reason", ""),
        }

    def simulate_rollback(self, batch_id: str) -> None:
        resolve_batch(self.project, batch_id, "accepted", "a mistake")
        self.run_stages()
        promotions = PromotionService(self.project)
        state = promotions.ledger.get_state()
        if state.champion != state.latest:
            promotions.promote_version(state.latest, "a mistake", force=True)
        promotions.roll_back_champion("too few alarms")


def simulate_table(path: Path, root: Path, seed: int) -> tuple[pd.DataFrame, list[Attack]]:
    rng = np.random.default_rng(seed)
    with np.load(path) as arrays:
        x = arrays["X"].astype(float)
        is_anomaly = arrays["y"] == 1
    simulation = Simulation(root, rng.permutation(x[~is_anomaly]), x[is_anomaly], rng)
    (root / "nights").mkdir()
    simulation.write_night(0, FIRST_ROW_COUNT, x[:0])
    create_project(root, {"source": str(root / "nights"), "id": "id"})
    settings_path = root / "oddmill.yaml"
    settings = settings_path.read_text().replace("candidates: []", TRAINING_SETTINGS)
    settings_path.write_text(settings)
    simulation.run_stages()

    shares = dict(zip(INCIDENT_NIGHTS, rng.permutation(INCIDENT_SHARES), strict=True))
    records = []
    attack = None
    for night in tqdm(range(1, NIGHT_COUNT + 1), path.stem, disable=None):
        if night in shares or night == min(SLOW_ATTACK_SHARES):
            attack = simulation.make_attack()
        share = (shares | SLOW_ATTACK_SHARES).get(night, 0)
        records.append(simulation.simulate_night(night, share, attack if share else None))
    return pd.DataFrame(records).assign(table=path.stem), simulation.attacks


def summarize_table(nights: pd.DataFrame, attacks: list[Attack]) -> dict[str, float]:
    normal_nights = nights[nights["share"] == 0]
    drifting = nights[nights["night"].isin(DRIFT_NIGHTS)]
    incidents = nights[nights["night"].isin(INCIDENT_NIGHTS) & nights["detected"]]
    return {
        "nights": len(nights),
        "detected attacks": sum(attack.is_detected for attack in attacks),
        "unlearned": sum(attack.is_unlearned for attack in attacks),
        "detected incidents": len(incidents),
        "held by screening": (incidents["batch"] == "held").sum(),
        "normal nights": len(normal_nights),
        "needed review": (
            (normal_nights["batch"] == "held") | (normal_nights["verdict"] == "hold")
        ).sum(),
        "drift nights": len(drifting),
        "promoted": (drifting["verdict"] == "promote").sum(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adbench", type=Path)
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nights", type=Path, help="a CSV file for the record of each night")
    options = parser.parse_args()
    summaries = {}
    records = []
    for name in options.tables:
        [path] = options.adbench.glob(f"*_{name}.npz")
        with tempfile.TemporaryDirectory() as directory:
            nights, attacks = simulate_table(path, Path(directory), options.seed)
        summaries[name] = summarize_table(nights, attacks)
        records.append(nights)
        if options.nights:
            pd.concat(records).to_csv(options.nights, index=False)
    summary = pd.DataFrame(summaries)
    print(summary.assign(total=summary.sum(axis=1)).to_string())
    print(f"Mean false alarms: {pd.concat(records)['false_alarms'].mean():.2%}")


if __name__ == "__main__":
    main()
