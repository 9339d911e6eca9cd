"""Time and peak memory of `oddmill run` by image count, and after adding 5% more images.

The images are random crops and rotations of a dataset's training images, with random brightness.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance
from tabulate import tabulate

from commands import measure_command


def add_images(originals: list[Image.Image], directory: Path, seeds: range) -> None:
    directory.mkdir(exist_ok=True)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        image = originals[seed % len(originals)]
        box = np.tile(image.size, 2) * (rng.uniform(0, 0.06, 4) + np.array([0, 0, 0.94, 0.94]))
        image = image.rotate(rng.uniform(-20, 20), fillcolor="white").crop(tuple(box))
        ImageEnhance.Brightness(image).enhance(rng.uniform(0.9, 1.1)).save(
            directory / f"{seed}.jpg"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[1_000, 10_000])
    options = parser.parse_args()
    rows = []
    originals = [Image.open(path).convert("RGB") for path in options.directory.glob("train/*/*")]
    for image_count in options.counts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            image_directory = Path(temporary_directory, "images")
            project = Path(temporary_directory, "project")
            add_images(originals, image_directory, range(image_count))
            measure_command("init", project, "--data", image_directory)
            full_run = measure_command("-C", project, "run")
            add_images(
                originals, image_directory, range(image_count, image_count + image_count // 20)
            )
            incremental_run = measure_command("-C", project, "run")
            rows.append(
                [
                    image_count,
                    *full_run,
                    *incremental_run,
                    100 * incremental_run[0] / full_run[0],
                    measure_command("-C", project, "run")[0],
                ]
            )
    headers = ["images", "full run, s", "MB", "5% more, s", "MB", "% of full", "unchanged, s"]
    print(tabulate(rows, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
