"""The scorer of images."""

from functools import cached_property
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from oddmill.inference.attribution import FeatureAttribution
from oddmill.inference.blob import Blob
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.io.directories import SampleFile
from oddmill.modalities.files.scorer import FileScorer
from oddmill.modalities.image.decoding import decode_image, is_mask
from oddmill.modalities.image.inputs import ImageInputBuilder
from oddmill.modalities.image.regions import find_top_regions, resize_heat_map
from oddmill.parallel import run_parallel

_OCCLUSION_GRID_SIZE = 8


class ImageScorer(FileScorer):
    """Takes a directory, a DataFrame with a column `path`, or one or more images.

    An image is a path, encoded bytes, a Pillow image, or a (height, width, channels) array.
    """

    @cached_property
    def input_builder(self) -> ImageInputBuilder:
        return ImageInputBuilder(self.manifest.table.imaging, self._graphs.get("backbone"))

    def heat_map(self, image: Any) -> np.ndarray:
        """Return the (height, width) anomaly map of one image, on the scale of `score`."""
        [blob] = self.parse_inputs([image]).source_refs
        return resize_heat_map(self.score_image(blob)[1], read_image_size(blob))

    def is_sample(self, file: SampleFile) -> bool:
        return not is_mask(file)

    def is_single_input(self, inputs: Any) -> bool:
        if isinstance(inputs, np.ndarray):
            return inputs.ndim in (2, 3)
        return super().is_single_input(inputs)

    def make_blob(self, item: Any, name: str) -> Blob:
        buffer = BytesIO()
        if isinstance(item, np.ndarray) and item.dtype != object:
            np.save(buffer, item)
        elif isinstance(item, Image.Image):
            ImageOps.exif_transpose(item).save(buffer, "PNG" if item.mode == "P" else "TIFF")
        else:
            return super().make_blob(item, name)
        return Blob.from_bytes(name, buffer.getvalue())

    def score_batch(self, values: FeatureBatch) -> np.ndarray:
        scores = run_parallel(
            lambda blob: self.score_image(blob, False)[0], values.source_refs, "image"
        )
        return np.array(scores, float)

    def score_image(self, blob: Blob, with_map: bool = True) -> tuple[float, np.ndarray]:
        """Return the score of `blob` and its heat map, which may be empty unless `with_map`."""
        inputs = {
            name: self.input_builder.build_input(blob, name)[None]
            for name in self._score_session.input_names
        }
        outputs = self._score_session.run(inputs)
        score = float(outputs["score"][0])
        if "map" in outputs:
            return score, outputs["map"][0]
        return score, self._compute_occlusion_map(inputs, score) if with_map else np.empty((0, 0))

    def explain_batch(self, values: FeatureBatch, top: int = 1) -> list[FeatureAttribution]:
        attributions: list[FeatureAttribution] = []
        for row, (_, heat_map) in enumerate(run_parallel(self.score_image, values.source_refs)):
            attributions += find_top_regions(
                heat_map, read_image_size(values.source_refs[row]), top, row
            )
        return attributions

    def compute_embeddings(self, values: FeatureBatch) -> np.ndarray:
        name = self._score_session.input_names[-1]
        grid_size = 1 if name == "patches" else 4

        def pool_input(blob: Blob) -> np.ndarray:
            x = self.input_builder.build_input(blob, name)
            cells = x.reshape(len(x), grid_size, x.shape[1] // grid_size, grid_size, -1)
            return cells.mean((2, 4)).ravel()

        return np.array(run_parallel(pool_input, values.source_refs), np.float32)

    def make_example_batch(self) -> FeatureBatch:
        imaging = self.manifest.table.imaging
        return self.parse_inputs(np.zeros((32, 32, imaging.channels), np.uint8))

    def _compute_occlusion_map(self, inputs: dict[str, np.ndarray], score: float) -> np.ndarray:
        """Return a map for a detector that has none, by occlusion sensitivity.

        Each cell is the decrease in the score when it is replaced by the image's mean, offset so
        that the largest decrease equals `score`.
        """
        cell_count = _OCCLUSION_GRID_SIZE**2
        occluded_inputs = {}
        for name, x in inputs.items():
            row, column = (np.arange(n) * _OCCLUSION_GRID_SIZE // n for n in x.shape[2:])
            masks = (
                np.arange(cell_count)[:, None, None] == row[:, None] * _OCCLUSION_GRID_SIZE + column
            )
            mean = x.mean((2, 3), keepdims=True).astype(x.dtype)
            occluded_inputs[name] = np.where(masks[:, None], mean, x)
        scores = self._score_session.run(occluded_inputs)["score"]
        return (score + scores.min() - scores).reshape(_OCCLUSION_GRID_SIZE, _OCCLUSION_GRID_SIZE)


def read_image_size(blob: Blob) -> tuple[int, int]:
    """Return the (width, height) of the image in `blob`, after its EXIF orientation."""
    with blob.open_stream() as file:
        image = decode_image(file, 1)
    return image.width, image.height
