"""Image datasets in the MVTec layout: train/good, test/TYPE and optionally ground_truth/TYPE.

The published results use `bottle` from MVTec AD (Bergmann et al. 2019, CC BY-NC-SA 4.0) and a
subset of the magnetic tile defects (Huang et al.).
"""

import shutil
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score


def test_pictures(directory: Path) -> list[Path]:
    return sorted((directory / "test").glob("*/*"))


def is_defective(images: list[Path]) -> np.ndarray:
    return np.array([image.parent.name != "good" for image in images])


def auroc(images: list[Path], scores: np.ndarray) -> float:
    return 100 * roc_auc_score(is_defective(images), scores)


def with_defects(
    directory: Path, output_directory: Path, defect_count: int, subdirectory: str, seed: int = 0
) -> list[Path]:
    """Copy the training images and `defect_count` defective test images to `output_directory`.

    The defective images go into `subdirectory`. Returns the remaining test images.
    """
    shutil.copytree(
        directory / "train/good", output_directory / "good", copy_function=shutil.copyfile
    )
    (output_directory / "good").chmod(0o755)
    (output_directory / subdirectory).mkdir(exist_ok=True)
    images = test_pictures(directory)
    moved_indices = np.random.default_rng(seed).permutation(np.flatnonzero(is_defective(images)))[
        :defect_count
    ]
    for index in moved_indices:
        shutil.copyfile(
            images[index], output_directory / subdirectory / f"moved-{index}{images[index].suffix}"
        )
    return [image for index, image in enumerate(images) if index not in moved_indices]
