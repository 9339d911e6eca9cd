"""Loads the scene models of a project, and converts their units to those of a clip."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oddmill.errors import StateError
from oddmill.io.directories import SampleFile
from oddmill.modalities.video import VideoModality
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.tracking import footage, state_layout
from oddmill.modalities.video.tracking.frame_state import FrameState
from oddmill.modalities.video.tracking.stored_models import SCENE_MANIFEST_FILE, SceneModels
from oddmill.project.context import Project
from oddmill.registry.versions import RECORD_DIRECTORY, Version, VersionRegistry
from oddmill.training.auxiliary import FAILURE_FILE_NAME

_SCENE_DIRECTORY = f"{RECORD_DIRECTORY}/scene"


@dataclass(frozen=True)
class SceneModelVersion:
    """The scene models of one version. `frame_rate` applies to frame directories."""

    project: Project
    version: int
    models: SceneModels
    frame_rate: float | None

    @classmethod
    def from_project(
        cls, project: Project, number: int | None = None, frame_rate: float | None = None
    ) -> SceneModelVersion:
        """Load version `number`, or else the champion or the newest version with scene models.

        Raises:
            StateError: The project is not a video project, or no such version has scene models.
        """
        if not isinstance(project.settings.modality, VideoModality):
            raise StateError(
                f"{project.root} is not a video project. See `oddmill init --help`.",
                code="modality_mismatch",
            )
        version = _find_version_with_models(project, number)
        models = SceneModels(lambda name: version.read_file(f"{_SCENE_DIRECTORY}/{name}"))
        return cls(project, version.number, models, frame_rate or project.settings.data.frame_rate)

    def open_clip(self, file: SampleFile) -> Clip:
        return Clip(file.path, file.name, self.frame_rate)

    def describe_objects(
        self, state: FrameState, source_size: tuple[int, int]
    ) -> dict[str, np.ndarray]:
        """Return the output columns for the objects of `state`, in pixels of `source_size`."""
        scale = np.divide(source_size, footage.FRAME_SIZE)
        posterior = state.posteriors
        # A new object has no prior, so its posterior is used.
        prior = np.where(
            state.priors[:, state_layout.IS_INITIALIZED, None] > 0, state.priors, posterior
        )
        pairs = {
            ("x", "y"): posterior[:, state_layout.POSITION],
            ("vx", "vy"): posterior[:, state_layout.VELOCITY] / self.models.metadata.step,
            ("width", "height"): posterior[:, state_layout.OBJECT_SIZE],
            ("sigma_x", "sigma_y"): np.sqrt(prior[:, state_layout.VARIANCE]),
        }
        columns = {
            name: pair[:, axis] * scale[axis]
            for names, pair in pairs.items()
            for axis, name in enumerate(names)
        }
        columns["entropy"] = state_layout.compute_position_entropy(prior) + np.log(scale).sum()
        columns["visible"] = state.detections[:, state_layout.VISIBLE_FRACTION]
        return {name: column.astype(float).round(2) for name, column in columns.items()}


def _find_version_with_models(project: Project, number: int | None) -> Version:
    versions = VersionRegistry(project)
    champion = versions.ledger.get_state().champion
    candidate_numbers = (
        [number]
        if number is not None
        else [*filter(None, [champion]), *versions.list_active_numbers()]
    )
    checked_versions = []
    for version in map(versions.get_active_version, candidate_numbers):
        if f"{_SCENE_DIRECTORY}/{SCENE_MANIFEST_FILE}" in version.registration.files:
            return version
        checked_versions.append(version)
    for version in checked_versions:
        if f"{_SCENE_DIRECTORY}/{FAILURE_FILE_NAME}" in version.registration.files:
            failure = version.read_record(f"scene/{Path(FAILURE_FILE_NAME).stem}")["failure"]
            raise StateError(
                f"the scene models of version {version.number} failed to train: {failure}",
                code="scene_training_failed",
            )
    subject = "no version has" if number is None else f"version {number} has no"
    raise StateError(
        f"{subject} scene models. Set `video.scenes` to true in"
        f" {project.paths.settings_file}, and run `oddmill run`.",
        code="missing_scene_models",
    )
