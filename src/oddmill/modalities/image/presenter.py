"""Requests, batch scoring and previews for images."""

from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, cast

from oddmill.inference.blob import Blob
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.modalities.files.presenter import FilePresenter
from oddmill.modalities.presenter import MediaPreview, RenderedPrediction

if TYPE_CHECKING:
    from oddmill.modalities.batch import ScoringResult
    from oddmill.modalities.files.batch_scoring import FileScoringJob
    from oddmill.modalities.image.scorer import ImageScorer

_MAX_PREVIEW_SIZE = 900
_PREVIEW_GAP_PIXELS = 8


class ImagePresenter(FilePresenter):
    """Adds heat maps to batch scoring and to the console."""

    output_options = ("heatmaps",)

    def score_files(self, scorer: Scorer, job: FileScoringJob) -> ScoringResult:
        from oddmill.modalities.image.batch_scoring import score_images

        return score_images(cast("ImageScorer", scorer), job)

    def render_prediction(
        self, scorer: Scorer, values: FeatureBatch, index: int, path: Path | None
    ) -> RenderedPrediction:
        assert path is not None
        return RenderedPrediction([], render_heat_map_preview(cast("ImageScorer", scorer), path))


# The console fetches a page and its media in separate requests.
@lru_cache(maxsize=8)
def render_heat_map_preview(scorer: ImageScorer, path: Path) -> MediaPreview:
    """Return a JPEG of the image at `path` next to its overlay. `path` is named by its digest."""
    from PIL import Image

    from oddmill.modalities.image.heat_maps import render_overlay

    blob = Blob.from_path("the image", path, path.name)
    _, heat_map = scorer.score_image(blob)
    original = render_overlay(scorer, blob, 0 * heat_map, _MAX_PREVIEW_SIZE)
    overlay = render_overlay(scorer, blob, heat_map, _MAX_PREVIEW_SIZE)
    offset = original.width + _PREVIEW_GAP_PIXELS
    preview = Image.new("RGB", (offset + original.width, original.height), "grey")
    preview.paste(original)
    preview.paste(overlay, (offset, 0))
    buffer = BytesIO()
    preview.save(buffer, "JPEG", quality=92)
    return MediaPreview(
        buffer.getvalue(), "image/jpeg", "The image, and a copy with its anomalous regions tinted."
    )
