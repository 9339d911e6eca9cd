"""Time and accuracy of adaptive resolution at several penalties, on toy and real video.

The --footage directory holds train/*.mp4, test/00.mp4 and test_labels.csv. Times are for the
exported graphs on one thread. They include sampling and planning, and exclude decoding.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score

from oddmill.demo.toy_camera import write_episode_video
from oddmill.demo.toy_world import add_incident
from oddmill.modalities.video.adaptive import CELL_PIXELS, COARSE_LEVEL, compute_sampling_plan
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.decoding.windows import LAG_SECONDS, WindowBlock, read_windows
from oddmill.modalities.video.estimators.sampling_policy import SamplingPolicy
from oddmill.modalities.video.scorer import VideoScorer
from oddmill.modalities.video.tracking.stored_models import SceneModels
from oddmill.modalities.video.tracking.tracks import track_confirmed_objects, track_objects
from oddmill.modalities.video.tracking.training import ADAPTIVE_SEARCH_RADIUS
from oddmill.pipeline.creation import create_project
from oddmill.pipeline.graph import STAGES
from oddmill.pipeline.run import PipelineRun
from oddmill.project.context import Project
from oddmill.registry.batches import read_admitted_data
from oddmill.settings import validate_settings
from oddmill.training.finalization import train_scorer
from oddmill.training.model_search import ModelSearch
from oddmill.training.sampling import load_training_rows
from scene_metrics import RecordedEpisode
from scenes import episodes, get_track_positions, measure_tracking, trained


@dataclass
class VideoDataset:
    """`test_clips` pairs each clip's blocks with its labels.

    Only a toy room has `flashes`, `plain` (episodes without incidents) and `models`.
    """

    name: str
    project: Project
    test_clips: list[tuple[list[WindowBlock], np.ndarray]]
    flashes: list[tuple[list[WindowBlock], np.ndarray]] = field(default_factory=list)
    plain: list[RecordedEpisode] = field(default_factory=list)
    models: SceneModels | None = None


def read_window_blocks(path: Path) -> list[WindowBlock]:
    return list(read_windows(Clip(path)))


def ingest_source(root: Path, source: Path) -> Project:
    create_project(root, {"source": str(source)})
    run = PipelineRun(Project.open(root))
    with run.lock_project(), run.tasks.track_run():
        for stage in STAGES[:2]:
            run.run_stage_if_stale(stage)
    return run.project


def toy(room: int, directory: Path, episode_count: int = 20, track: bool = True) -> VideoDataset:
    def iter_labelled_clips(
        kinds: list, first_seed: int
    ) -> Iterator[tuple[list[WindowBlock], np.ndarray]]:
        for kind, clip in zip(
            kinds, episodes(room, first_seed, len(kinds), directory), strict=True
        ):
            write_episode_video(episode := add_incident(clip.episode, kind), clip.path)
            yield read_window_blocks(clip.path), episode.anomaly_mask

    train_clips = episodes(room, 0, 20, directory / "train")
    for clip in train_clips:
        write_episode_video(clip.episode, clip.path)
    return VideoDataset(
        f"toy {room}",
        ingest_source(directory / "project", directory / "train"),
        list(iter_labelled_clips(["intruder", "runner"] * (episode_count // 2), 600)),
        list(iter_labelled_clips(["flash"] * 2 * episode_count, 700)),
        episodes(room, 500, episode_count, directory),
        trained(train_clips, room) if track else None,
    )


def load_real_dataset(source: Path, directory: Path) -> VideoDataset:
    labels = pd.read_csv(source / "test_labels.csv")["anomaly"].to_numpy()
    test_clips = [(read_window_blocks(source / "test/00.mp4"), labels)]
    return VideoDataset(
        source.name, ingest_source(directory / "project", source / "train"), test_clips
    )


def fitted(project: Project, seed: int, policy_parameters: dict | None) -> VideoScorer:
    """Train the default candidate as `oddmill run` does. None disables adaptive sampling."""
    document = project.settings.model_dump(mode="json") | {"seed": seed}
    document["video"]["adaptive"] = policy_parameters is not None
    document["training"] |= {
        "candidates": ["default"],
        "methods": {"scout": policy_parameters or {}},
    }
    settings = validate_settings(document)
    rows = load_training_rows(project.partition_store, read_admitted_data(project), settings)
    return train_scorer(ModelSearch(rows, settings))[0]


def score_blocks(scorer: VideoScorer, blocks: list[WindowBlock]) -> dict[str, np.ndarray]:
    outputs = list(scorer.inference_session.run_blocks(blocks, ahead=False))
    return {name: np.concatenate([part[name] for part in outputs]) for name in outputs[0]}


def compute_sampling_levels(scorer: VideoScorer, blocks: list[WindowBlock]) -> np.ndarray:
    return np.concatenate(
        [
            compute_sampling_plan(scorer.inference_session.policy_session, b.windows).levels
            for b in blocks
        ]
    )


def compute_read_fractions(scorer: VideoScorer, blocks: list[WindowBlock]) -> np.ndarray:
    """Return the fraction of each frame that is read, for its own score or a later frame's."""
    outputs = score_blocks(scorer, blocks)
    levels = compute_sampling_levels(scorer, blocks)
    fresh_indices = np.flatnonzero(outputs["fresh"])
    read_levels = np.zeros_like(levels)
    for lag in LAG_SECONDS:
        frames = (fresh_indices - round(lag / np.median(np.diff(outputs["seconds"])))).clip(0)
        np.maximum.at(read_levels, frames, levels[fresh_indices].clip(0 if lag else COARSE_LEVEL))
    return np.choose(read_levels.astype(int), (1 / 16, 1 / 4, 1)).mean((1, 2))


def measure_scorer(
    dataset: VideoDataset, scorer: VideoScorer, full_scorer: VideoScorer
) -> dict[str, float]:
    durations = measure_frame_microseconds([*dict.fromkeys([scorer, full_scorer])], dataset)
    return {"microseconds": durations[0], "time": durations[0] / durations[-1]} | quality(
        dataset, scorer
    )


def tracked(dataset: VideoDataset, search_radius: float | None) -> dict[str, float]:
    """Measure the tracker, which selects pixels by its SRNN's uncertainty."""
    dataset.models.metadata = dataset.models.metadata.model_copy(update={"reach": search_radius})
    read_fractions = [
        view.read_fraction
        for clip in dataset.plain[:5]
        for _, view, _ in track_objects(dataset.models, clip.frames)
    ]
    tracks = [
        get_track_positions(
            [state for _, state in track_confirmed_objects(dataset.models, clip.frames)]
        )
        for clip in dataset.plain
    ]
    return {
        "pixels": np.mean(read_fractions),
        "tracking error": measure_tracking(dataset.plain, tracks)["error"],
    }


def measure_frame_microseconds(scorers: list[VideoScorer], dataset: VideoDataset) -> np.ndarray:
    """Return the CPU time per frame of each scorer: the minimum of five interleaved repeats."""
    durations = np.zeros((5, len(scorers)))
    for repeat, index in np.ndindex(durations.shape):
        start_time = time.process_time()
        frame_count = sum(
            len(score_blocks(scorers[index], blocks)["score"]) for blocks, _ in dataset.test_clips
        )
        durations[repeat, index] = 1e6 * (time.process_time() - start_time) / frame_count
    return durations.min(0)


def is_flash_in_confident_cell(
    scorer: VideoScorer, blocks: list[WindowBlock], is_anomaly: np.ndarray
) -> bool:
    """Return whether the uncertainty of the flash's cell is at most its frame's median."""
    window = blocks[0].windows[is_anomaly]
    uncertainty = compute_sampling_plan(
        scorer.inference_session.policy_session, window
    ).uncertainty[0]
    flash_pixel_counts = (window[0, -1] > 240).reshape(5, CELL_PIXELS, 8, CELL_PIXELS).sum((1, 3))
    return uncertainty.flat[flash_pixel_counts.argmax()] <= np.median(uncertainty)


def quality(dataset: VideoDataset, scorer: VideoScorer) -> dict[str, float]:
    is_adaptive = scorer.inference_session.policy_session is not None
    labels = np.concatenate([labels for _, labels in dataset.test_clips])
    scores = np.concatenate(
        [score_blocks(scorer, blocks)["score"] for blocks, _ in dataset.test_clips]
    )
    read_fractions = (
        [compute_read_fractions(scorer, blocks) for blocks, _ in dataset.test_clips]
        if is_adaptive
        else [[1]]
    )
    metrics = {
        "pixels": np.concatenate(read_fractions).mean(),
        "AUROC": 100 * roc_auc_score(labels, scores),
        "false alarms": scorer.apply_threshold(scores[labels == 0])[1].mean(),
    }
    if dataset.flashes:
        peaks = [
            score_blocks(scorer, blocks)["score"][is_anomaly][0]
            for blocks, is_anomaly in dataset.flashes
        ]
        is_flagged = scorer.apply_threshold(np.array(peaks))[1]
        metrics["flashes"] = is_flagged.mean()
        if is_adaptive:
            metrics["where sure"] = is_flagged[
                [is_flash_in_confident_cell(scorer, *flash) for flash in dataset.flashes]
            ].mean()
    return metrics


def plot_results(table: pd.DataFrame, path: Path) -> None:
    figure = Figure((10.2, 3.1), layout="constrained")
    table = table[table["bottleneck"].fillna(0) == 0]
    labels = ("time relative to full resolution", "frame AUROC", "tracking error in pixels")
    panels = zip(figure.subplots(1, 3), ("time", "AUROC", "tracking error"), labels, strict=True)
    for axes, name, label in panels:
        parameter, default = (
            ("reach", ADAPTIVE_SEARCH_RADIUS)
            if name == "tracking error"
            else ("penalty", SamplingPolicy().penalty)
        )
        for index, (dataset, rows) in enumerate(table.groupby("data")):
            means = rows.groupby(parameter)[["pixels", name]].mean().sort_values("pixels")
            axes.plot(*means.to_numpy().T, "o-", color=f"C{index}", label=dataset, markersize=4)
            default_point = means[means.index == default].to_numpy().T
            axes.plot(*default_point, "o", color=f"C{index}", markersize=11, fillstyle="none")
        axes.axvline(0.25, color="grey", linewidth=0.8, linestyle=":")
        axes.set(xlabel="fraction of pixels read", xscale="log", ylabel=label)
        axes.set_xticks([0.1, 0.25, 0.5, 1], ["10%", "25%", "50%", "all"])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, title="circled: the default")
    figure.savefig(path, dpi=100)


def iter_results(dataset: VideoDataset, options: argparse.Namespace) -> Iterator[dict]:
    for seed in options.seeds:
        full_scorer = fitted(dataset.project, seed, None)
        yield {"penalty": 0, "bottleneck": 0} | measure_scorer(dataset, full_scorer, full_scorer)
        for penalty, bottleneck in product(options.penalties, options.bottlenecks):
            policy_parameters = {"penalty": penalty, "bottleneck": bottleneck}
            yield policy_parameters | measure_scorer(
                dataset, fitted(dataset.project, seed, policy_parameters), full_scorer
            )
    for search_radius in (0, 1, 2, ADAPTIVE_SEARCH_RADIUS, 10, np.inf) if dataset.models else ():
        yield {"reach": search_radius} | tracked(
            dataset, None if search_radius == np.inf else search_radius
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--footage", type=Path)
    parser.add_argument("--rooms", type=int, nargs="*", default=[12])
    parser.add_argument("--seeds", type=int, nargs="*", default=[2])
    parser.add_argument("--penalties", type=float, nargs="+", default=[0.3, 1, 1.5, 3])
    parser.add_argument("--bottlenecks", type=float, nargs="+", default=[0])
    parser.add_argument("--track", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--table", type=Path, help="a CSV file to append the results to")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    rows = []
    if options.table and options.table.exists():
        rows = pd.read_csv(options.table).to_dict("records")
    for source in [*options.rooms, *filter(None, [options.footage])]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            if isinstance(source, Path):
                dataset = load_real_dataset(source, Path(temporary_directory))
            else:
                dataset = toy(source, Path(temporary_directory), track=options.track)
            rows += [{"data": dataset.name} | row for row in iter_results(dataset, options)]
    table = pd.DataFrame(rows)
    print("A penalty of 0, or an infinite reach (search radius), means full resolution.")
    for parameters in (["bottleneck", "penalty"], ["reach"]):
        if parameters[0] in table:
            means = table.groupby(["data", *parameters]).mean().dropna(axis=1, how="all")
            print(means.round(3).to_string())
    if options.table:
        table.to_csv(options.table, index=False)
    if options.plot:
        plot_results(table.reindex(columns=[*{*table, "reach", "tracking error"}]), options.plot)


if __name__ == "__main__":
    main()
