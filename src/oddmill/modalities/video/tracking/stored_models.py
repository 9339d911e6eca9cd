"""The stored form of the scene models: `scene.json`, ONNX graphs and two images."""

import io
from collections.abc import Callable
from functools import cached_property

import numpy as np
from PIL import Image

from oddmill.base_model import FrozenModel
from oddmill.errors import StateError
from oddmill.inference.onnx_session import OnnxSession
from oddmill.io.files import encode_json
from oddmill.modalities.video.tracking.footage import HEIGHT
from oddmill.modalities.video.tracking.state_layout import MAX_DISTRACTORS

SCENE_FORMAT_VERSION = 1
SCENE_MANIFEST_FILE = "scene.json"
BACKGROUNDS_FILE = "backgrounds.png"
OCCLUDERS_FILE = "fixtures.png"


class Occluder(FrozenModel):
    """A static region that objects pass behind.

    Attributes:
        box: Its left, top, right and bottom.
        hides: The fraction of the training steps in which it occludes an object.
        place: The most frequent position of an occluded object.
    """

    box: tuple[int, int, int, int]
    hides: float
    place: tuple[float, float]


class SceneMetadata(FrozenModel):
    """The content of `scene.json`. Lengths are in model pixels.

    Attributes:
        step: The seconds per step.
        usual_size: The median object size.
        supple: Whether objects are deformable.
        reach: The `search_radius` of `ObjectTracker`.
        fixtures: The static occluders, numbered from 1.
    """

    format: int = SCENE_FORMAT_VERSION
    step: float
    usual_size: tuple[float, float]
    supple: bool = False
    reach: float | None = None
    fixtures: list[Occluder] = []


class MotionSession:
    """The exported motion model `name`, which is `forward` or `backward`."""

    def __init__(self, read_file: Callable[[str], bytes], name: str) -> None:
        self._prior_session = OnnxSession(read_file(f"{name}-prior.onnx"))
        self._posterior_session = OnnxSession(read_file(f"{name}-posterior.onnx"))

    def predict_state(self, estimates: np.ndarray) -> np.ndarray:
        return self._prior_session(estimates) if len(estimates) else estimates

    def correct_state(self, estimates: np.ndarray, detections: np.ndarray) -> np.ndarray:
        return self._posterior_session(estimates, detections) if len(estimates) else estimates


class SceneModels:
    """The loaded scene models, which do not need torch. `read_file` returns a file by name."""

    def __init__(self, read_file: Callable[[str], bytes]) -> None:
        self._read_file = read_file
        self.metadata = SceneMetadata.model_validate_json(read_file(SCENE_MANIFEST_FILE))
        if self.metadata.format != SCENE_FORMAT_VERSION:
            raise StateError(
                f"{SCENE_MANIFEST_FILE} has format {self.metadata.format}. Upgrade oddmill.",
                code="unsupported_format_version",
            )
        self.forward_motion = MotionSession(read_file, "forward")
        self._localizer_session = OnnxSession(read_file("finder.onnx"))
        stacked = _decode_png(read_file(BACKGROUNDS_FILE))
        self.backgrounds = np.split(stacked, len(stacked) // HEIGHT)

    @cached_property
    def backward_motion(self) -> MotionSession:
        return MotionSession(self._read_file, "backward")

    @cached_property
    def occluder_map(self) -> np.ndarray:
        """The occluder number of each pixel (80, 128), or 0."""
        return _decode_png(self._read_file(OCCLUDERS_FILE))

    def localize_objects(
        self,
        layers: np.ndarray,
        positions: np.ndarray,
        sizes: np.ndarray,
        colors: np.ndarray,
        distractors: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the detections and observed colors of the objects expected at `positions`."""
        inputs = {
            "layers": layers,
            "places": positions,
            "sizes": sizes.clip(3, 96),
            "colours": colors,
        }
        inputs["rivals"] = (
            np.zeros((len(positions), MAX_DISTRACTORS, 5)) if distractors is None else distractors
        )
        outputs = self._localizer_session.run(
            {name: np.ascontiguousarray(array, np.float32) for name, array in inputs.items()}
        )
        return outputs["sightings"], outputs["shades"]


def serialize_scene_metadata(metadata: SceneMetadata) -> bytes:
    return encode_json(metadata.model_dump(mode="json"))


def encode_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def _decode_png(png: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(png), formats=["png"]))
