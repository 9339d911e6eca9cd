"""Batch scoring of images, with heat maps and bounding boxes."""

from dataclasses import replace

import numpy as np
import pandas as pd

from oddmill.inference.attribution import FeatureAttribution
from oddmill.inference.blob import Blob
from oddmill.io.files import atomic_write
from oddmill.modalities.batch import ScoringResult
from oddmill.modalities.files.batch_scoring import FileScoringJob, score_each_file
from oddmill.modalities.image.heat_maps import render_overlay
from oddmill.modalities.image.regions import find_top_regions
from oddmill.modalities.image.scorer import ImageScorer, read_image_size


def score_images(scorer: ImageScorer, job: FileScoringJob) -> ScoringResult:
    """Score `job.files`. With `explain`, each alarm gets its most anomalous region's box."""
    heat_map_paths = job.resolve_output_paths(job.options.heatmaps, (".png",))
    regions: dict[str, FeatureAttribution] = {}

    def score_blob(blob: Blob) -> float:
        score, heat_map = scorer.score_image(blob, job.options.explain or bool(heat_map_paths))
        if heat_map_paths:
            with atomic_write(heat_map_paths[blob.name]) as temporary_path:
                render_overlay(scorer, blob, heat_map).save(temporary_path, compress_level=1)
        if job.options.explain and score > scorer.threshold:
            [regions[blob.name]] = find_top_regions(heat_map, read_image_size(blob), 1)
        return score

    result = score_each_file(scorer, job, score_blob)
    if not job.options.explain:
        return result
    indices = np.flatnonzero([file.name in regions for file in job.files])
    columns = build_bounding_box_columns(
        [regions[job.files[index].name] for index in indices], indices
    )
    return replace(result, frame=result.frame.join(columns))


def build_bounding_box_columns(
    attributions: list[FeatureAttribution], rows: np.ndarray
) -> pd.DataFrame:
    """Return the columns that `--explain` adds, from one attribution for each of `rows`."""
    sides = ["left", "top", "right", "bottom"]
    return pd.DataFrame([attribution.seen for attribution in attributions], rows, sides, "Int64")
