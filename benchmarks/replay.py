"""Thirty Aurora nights with seasonal drift, a night of corrupt data and a night of mass intrusion.

python benchmarks/replay.py [--plot FILE.png]

Each night is scored, monitored, and added to the source. For the first ten nights only an alert
triggers a run; after that the pipeline runs every night. The only manual action is approving the
version that is held at the drift limit. The stages run without Prefect.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm import trange

from oddmill.demo.aurora import INTRUDER_FEATURES, simulate_clip_features
from oddmill.errors import DataError
from oddmill.modalities.batch import ScoringOptions
from oddmill.monitoring.check import check_production
from oddmill.pipeline.creation import create_project
from oddmill.pipeline.graph import STAGES
from oddmill.pipeline.run import PipelineRun
from oddmill.project.context import Project
from oddmill.registry.batches import read_batch_checks
from oddmill.registry.ledger.store import Ledger
from oddmill.registry.promotion import PromotionService
from oddmill.registry.versions import VersionRegistry
from oddmill.scoring.batch import score_source

CLIP_COUNT = 2_000
BROKEN = 14
INTRUSION = 22
NIGHTLY_FROM = 11
APPROVED = "approved at the drift limit"


def simulate_normal_night(night: int, clip_count: int = CLIP_COUNT) -> pd.DataFrame:
    """Return normal clips, whose brightness falls and whose motion rises with `night`."""
    clips = simulate_clip_features(clip_count, night + clip_count, 10_000 * night, intruders=0)
    return clips.assign(
        brightness=clips["brightness"] - 0.6 * night, motion=clips["motion"] * (1 + 0.004 * night)
    )


def simulate_source_night(night: int) -> pd.DataFrame:
    clips = simulate_normal_night(night)
    if night == BROKEN:
        clips["active_sec"] *= 1_000
    if night == INTRUSION:
        noise = np.random.default_rng(0).normal(0, [3, 0, 1], (CLIP_COUNT // 3, 3))
        columns = ["motion", "blobs", "active_sec"]
        clips.loc[: CLIP_COUNT // 3 - 1, columns] = noise + [
            INTRUDER_FEATURES[name] for name in columns
        ]
    return clips


def run_pipeline(root: Path) -> str:
    run = PipelineRun(Project.open(root))
    try:
        with run.lock_project(), run.tasks.track_run():
            for stage in STAGES:
                run.run_stage_if_stale(stage)
    except DataError:
        return "stopped by validation"
    if read_batch_checks(run.project)[-1].status == "held":
        return "held for a person"
    verdict = Ledger(run.project).find_entries("verdict", limit=1)[0].body.details.to_json()
    evidence = verdict["evidence"]
    if [regression["code"] for regression in evidence.get("regressions", [])] == ["drift"]:
        PromotionService(run.project).promote_version(
            evidence["challenger"], "the nights have darkened"
        )
        return APPROVED
    return verdict["action"]


def replay(root: Path) -> pd.DataFrame:
    (root / "nights").mkdir()
    simulate_source_night(0).to_csv(root / "nights/00.csv", index=False)
    create_project(root, {"source": str(root / "nights"), "id": "clip"})
    settings = (
        (root / "oddmill.yaml")
        .read_text()
        .replace("  batches:", "  batches: 4")
        .replace("budget: 10", "budget: 2")
    )
    (root / "oddmill.yaml").write_text(
        settings.replace("monitor:", f"monitor:\n  max_rows: {CLIP_COUNT}")
    )
    run_pipeline(root)
    project = Project.open(root)
    versions = VersionRegistry(project)
    nights = {}
    first_scorer = versions.load_scorer()
    for night in trange(1, 31, disable=None):
        path = root / f"nights/{night:02}.csv"
        champion = versions.load_scorer()
        normal_clips = simulate_normal_night(night, 10_000)
        simulate_source_night(night).to_csv(path, index=False)
        score_source(project, path, None, ScoringOptions())
        alerts = check_production(versions)["alerts"]
        nights[night] = {
            "version": champion.version,
            "false alarms %": 100 * champion.score(normal_clips)["is_anomaly"].mean(),
            "never retrained %": 100 * first_scorer.score(normal_clips)["is_anomaly"].mean(),
            "intrusion flagged %": (
                100
                * champion.score(simulate_source_night(INTRUSION)[: CLIP_COUNT // 3])[
                    "is_anomaly"
                ].mean()
            ),
            "alerts": ", ".join(alerts),
            "run": run_pipeline(root) if alerts or night >= NIGHTLY_FROM else "",
        }
    return pd.DataFrame.from_dict(nights, orient="index")


def plot_false_alarms(nights: pd.DataFrame, path: Path) -> None:
    figure = Figure((8, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(nights["never retrained %"], color="#9aa3ad", label="never retrained")
    axes.plot(nights["false alarms %"], color="#2a6fb0", label="oddmill")
    promoted = nights[nights["run"] == "promote"]
    axes.scatter(
        promoted.index, promoted["false alarms %"], 14, "#2a6fb0", label="a promotion that night"
    )
    axes.axhline(1, color="black", linestyle=":", linewidth=1, label="budget")
    annotations = {BROKEN: "broken data:\nstopped", INTRUSION: "intrusion:\nheld"}
    annotations |= dict.fromkeys(nights.index[nights["run"] == APPROVED], "drift limit:\napproved")
    for night, text in annotations.items():
        axes.annotate(
            text,
            (night, nights["false alarms %"][night]),
            (0, 32),
            textcoords="offset points",
            ha="center",
            arrowprops={"arrowstyle": "->"},
        )
    axes.set(xlabel="night", ylabel="false alarms on normal clips, %", yscale="log")
    axes.set_yticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        nights = replay(Path(root))
    print(nights.round(2).to_string())
    if options.plot:
        plot_false_alarms(nights, options.plot)


if __name__ == "__main__":
    main()
