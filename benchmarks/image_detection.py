"""The default image scorer and its baselines, trained on a dataset's `train` directory.

One baseline is DINOv2-small in plain torch at 224 pixels, with every training patch in its memory
bank. With --anomalib PYTHON, that interpreter also runs anomalib's PatchCore. Each uses both cores,
and its time includes reading the files.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from tabulate import tabulate
from torch.nn import functional
from transformers import AutoModel

import oddmill
from image_sets import auroc, is_defective, test_pictures, with_defects

ScoringFunction = Callable[[list[Path]], np.ndarray]


def fit_dinov2_baseline(train_paths: list[Path]) -> ScoringFunction:
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

    @torch.inference_mode()
    def embed_patches(paths: list[Path]) -> torch.Tensor:
        pixels = np.stack([Image.open(path).convert("RGB").resize((224, 224)) for path in paths])
        x = ((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
        return functional.normalize(model(x).last_hidden_state[:, 1:], dim=-1)

    def split_batches(paths: list[Path]) -> list[list[Path]]:
        return [paths[start : start + 8] for start in range(0, len(paths), 8)]

    # Chunked, so that each matrix product fits in the CPU cache.
    memory_bank = (
        torch.cat([embed_patches(batch) for batch in split_batches(train_paths)])
        .flatten(0, 1)
        .split(2_048)
    )

    def score_batch(batch: list[Path]) -> torch.Tensor:
        embeddings = embed_patches(batch)
        nearest = torch.stack([(embeddings @ chunk.T).amax(-1) for chunk in memory_bank]).amax(0)
        return (1 - nearest).topk(3).values.mean(1)

    return lambda paths: torch.cat([score_batch(batch) for batch in split_batches(paths)]).numpy()


def measure_scoring(score_images: ScoringFunction, images: list[Path]) -> list[float]:
    score_images(images[:8])
    start_time = time.perf_counter()
    scores = score_images(images)
    return [auroc(images, scores), len(images) / (time.perf_counter() - start_time)]


def compute_pixel_auroc(scorer: object, directory: Path, images: list[Path]) -> float:
    """Return the AUROC over every third pixel per axis, at the original image resolution."""
    masks = []
    heat_maps = []
    for image in images:
        heat_maps.append(scorer.heat_map(image)[::3, ::3].ravel())
        mask_path = directory / "ground_truth" / image.parent.name / f"{image.stem}_mask.png"
        mask = (
            np.asarray(Image.open(mask_path).convert("L"))[::3, ::3] > 127
            if mask_path.exists()
            else None
        )
        masks.append(np.zeros(len(heat_maps[-1]), bool) if mask is None else mask.ravel())
    return 100 * roc_auc_score(np.concatenate(masks), np.concatenate(heat_maps))


def measure_dataset(directory: Path, anomalib_python: str | None, with_baseline: bool) -> None:
    images = test_pictures(directory)
    start_time = time.perf_counter()
    scorer = oddmill.fit(directory / "train")
    print(f"\n{directory.name}: trained in {time.perf_counter() - start_time:.0f} s")
    rows = [["oddmill", *measure_scoring(lambda paths: scorer.score(paths)["score"], images)]]
    if with_baseline:
        baseline = fit_dinov2_baseline(sorted((directory / "train").glob("*/*")))
        rows.append(["DINOv2-small, full memory", *measure_scoring(baseline, images)])
    if anomalib_python:
        script = Path(__file__).with_name("image_anomalib.py")
        result = json.loads(
            subprocess.check_output([anomalib_python, script, directory]).splitlines()[-1]
        )
        rows.append(["PatchCore", auroc(images, result["scores"]), result["speed"]])
    print(tabulate(rows, ["", "AUROC", "images/s"], floatfmt=".1f"))

    flags = scorer.score(images)["is_anomaly"].to_numpy()
    is_anomaly = is_defective(images)
    print(
        f"Flags {flags[is_anomaly].mean():.0%} of defective and {flags[~is_anomaly].mean():.1%} of"
        f" good images"
    )
    if (directory / "ground_truth").exists():
        print(f"Pixel AUROC {compute_pixel_auroc(scorer, directory, images):.1f}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        remaining_images = with_defects(directory, Path(temporary_directory), 5, "good")
        result = oddmill.fit(temporary_directory).score(remaining_images)
    recall = result["is_anomaly"][is_defective(remaining_images)].mean()
    print(
        f"With five defective images in training: {auroc(remaining_images, result['score']):.1f},"
        f" flags"
        f" {recall:.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--anomalib", metavar="PYTHON")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for directory in options.directories:
        measure_dataset(directory, options.anomalib, options.peers)


if __name__ == "__main__":
    main()
