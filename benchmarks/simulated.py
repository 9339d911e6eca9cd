"""Simulated inputs of each modality, for speed benchmarks."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.signal import lfilter

from large_tables import make_synthetic_table
from oddmill.demo.aurora_scene import make_normal_scene, render_scene


def write_table(directory: Path, count: int, first_id: int) -> None:
    make_synthetic_table(count, first_id).to_csv(directory / f"{first_id}.csv", index=False)


def write_sequence(directory: Path, count: int, first_id: int) -> None:
    noise = np.random.default_rng(first_id).normal(size=(count, 8))
    frame = pd.DataFrame(lfilter([1], [1, -0.8], noise, axis=0).round(3)).add_prefix("x")
    frame.insert(0, "step", range(first_id, first_id + count))
    frame.to_csv(directory / f"{first_id}.csv", index=False)


def write_images(directory: Path, count: int, first_id: int) -> None:
    for seed in range(first_id, first_id + count):
        pixels = np.random.default_rng(seed).normal(128, 20, (24, 24, 3)).astype(np.uint8)
        Image.fromarray(pixels).resize((512, 512), Image.BICUBIC).save(directory / f"{seed}.jpg")


def write_videos(directory: Path, count: int, first_id: int) -> None:
    for seed in range(first_id, first_id + count):
        render_scene(make_normal_scene(seed), directory / f"{seed}.mp4")


INPUT_WRITERS = {
    "table": write_table,
    "sequence": write_sequence,
    "images": write_images,
    "video": write_videos,
}
