"""Accuracy and time of a project on a fixed camera, relative to PyAV's decoding time.

It trains on unlabelled hours and tests on one labelled hour. The directory holds train/*.mp4,
test/00.mp4 and test_labels.csv. The published results use the home camera of F. S. Hofmann (2021).
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import pandas as pd
from sklearn.metrics import roc_auc_score

import oddmill
from commands import measure_command
from oddmill.dataset.rows import Split
from oddmill.io.directories import SampleFile
from oddmill.modalities.video.decoding.clip import Clip, open_clip_blob
from oddmill.modalities.video.inputs import build_frame_batch
from oddmill.pipeline.run import PipelineRun
from oddmill.pipeline.stages.pretrain import restore_encoders
from oddmill.project.context import Project
from oddmill.training.model_search import single_threaded_training


def measure_median_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return sorted(durations)[repeats // 2]


def decode_clips(*clips: Path) -> None:
    for clip in clips:
        with av.open(str(clip)) as container:
            for _ in container.decode(video=0):
                pass


def repeat_clip(clip: Path, output_path: Path, repeats: int) -> Path:
    """Concatenate `repeats` copies of `clip`, without re-encoding."""
    with av.open(str(output_path), "w") as output:
        for repeat in range(repeats):
            with av.open(str(clip)) as source:
                video = source.streams.video[0]
                stream = (
                    output.streams.video[0] if repeat else output.add_stream_from_template(video)
                )
                for packet in (packet for packet in source.demux(video) if packet.size):
                    packet.pts += repeat * video.duration
                    packet.dts += repeat * video.duration
                    packet.stream = stream
                    output.mux(packet)
    return output_path


def measure_candidates(root: Path, clip: Path, labels: pd.Series) -> None:
    run = PipelineRun(Project.open(root))
    search = run.search_spec.search
    restore_encoders(run.project, search)
    scorer = oddmill.load(root)
    holdout_batch = search.sample.feature_batch.take(search.sample.splits == Split.GATE)
    flag_rate = scorer.apply_threshold(scorer.score_batch(holdout_batch))[1].mean()
    print(f"Flags {flag_rate:.1%} of {len(holdout_batch):,} held-out frames of the training hours")
    trainer = search.create_trainer(search.split_plan.final_train_indices)
    blob = open_clip_blob(SampleFile(clip.name, clip), None)
    test_inputs = trainer.build_inputs(
        build_frame_batch(blob, labels.index.to_numpy(), search.schema)
    )
    with single_threaded_training():
        for candidate in search.candidates:
            scores = trainer.make_scoring_function(candidate)(test_inputs)
            print(f"{candidate.name:24} {100 * roc_auc_score(labels, scores):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    train_clips = sorted(directory.glob("train/*"))
    clip = directory / "test/00.mp4"
    labels = pd.read_csv(directory / "test_labels.csv", index_col="frame")["anomaly"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "project")
        decode_seconds = measure_median_seconds(lambda: decode_clips(*train_clips))
        measure_command("init", root, "--data", directory / "train")
        seconds = measure_median_seconds(lambda: measure_command("-C", root, "run"), 1)
        print(
            f"Training: {seconds:.1f} s, {seconds / decode_seconds:.1f} times decoding"
            f" ({decode_seconds:.2f} s)"
        )

        scorer = oddmill.load(root)
        decode_seconds = measure_median_seconds(lambda: decode_clips(clip), 5)
        output_options = ["-o", Path(temporary_directory, "scores.csv")]
        for interface, seconds in {
            "Python": measure_median_seconds(lambda: scorer.score(clip), 5),
            "command": measure_median_seconds(
                lambda: measure_command("-C", root, "score", clip, *output_options)
            ),
        }.items():
            print(
                f"Scoring by {interface}: {seconds:.2f} s,"
                f" {seconds / decode_seconds:.1f} times decoding"
                f" ({decode_seconds:.2f} s)"
            )
        for repeats in (1, 8, 24):
            long_clip = repeat_clip(clip, Path(temporary_directory, f"{repeats}.mp4"), repeats)
            peak_megabytes = measure_command("-C", root, "score", long_clip, *output_options)[1]
            print(
                f"Scoring {Clip(long_clip).metadata.frame_count:,} frames peaks at"
                f" {peak_megabytes:.0f} MB"
            )

        scored = scorer.score(clip)
        flag_rates = scored["is_anomaly"].groupby(labels).mean()
        print(f"AUROC {100 * roc_auc_score(labels, scored['score']):.1f}")
        print(
            f"Flags {flag_rates[0]:.1%} of the normal frames and {flag_rates[1]:.1%} of the"
            f" anomalous"
        )
        measure_candidates(root, clip, labels)


if __name__ == "__main__":
    main()
