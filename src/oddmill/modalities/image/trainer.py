"""The trainer for images."""

from functools import cached_property
from typing import ClassVar

from oddmill.inference.blob import Blob
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.modalities.image.inputs import ImageInputBuilder
from oddmill.parallel import run_parallel
from oddmill.training.batched_trainer import BatchedTrainer
from oddmill.training.candidates import Candidate
from oddmill.training.trainer import make_configured_method


class ImageTrainer(BatchedTrainer):
    """Fits candidates to pixels or backbone features, which it caches beforehand."""

    default_encoder: ClassVar[str] = "pixels"
    batch_size = 4
    precomputes_inputs = True

    @cached_property
    def input_builder(self) -> ImageInputBuilder:
        return ImageInputBuilder(self.settings.data_schema.imaging, self.backbone_graph)

    def precompute_inputs(self, batches: list[FeatureBatch], candidates: list[Candidate]) -> None:
        encoder_names = {
            member.encoder or self.default_encoder
            for candidate in candidates
            for member, _ in candidate.members
        }
        input_names = {
            make_configured_method(self.settings, "encoders", name).input_name or "x"
            for name in encoder_names
        }
        if not self.backbone_graph:
            input_names.discard("patches")
        blobs = {blob.digest: blob for batch in batches for blob in batch.source_refs}

        def cache_inputs(blob: Blob) -> None:
            for name in input_names:
                self.input_builder.build_input(blob, name)

        run_parallel(cache_inputs, list(blobs.values()), "image")
