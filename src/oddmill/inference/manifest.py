"""The stored form of a scorer: `manifest.json` and the ONNX graphs that it names."""

from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints, ValidationError

from oddmill.base_model import FrozenModel, omit_if_default, stored_as
from oddmill.errors import IntegrityError, StateError
from oddmill.inference.calibration import Calibration
from oddmill.inference.features import FeatureTransformer
from oddmill.inference.schema import Schema
from oddmill.io.files import encode_json, read_json, read_verified_bytes, write_bytes

MANIFEST_FORMAT_VERSION = 1
MANIFEST_FILENAME = "manifest.json"


class BackboneMetadata(FrozenModel):
    """A pretrained model. `sha256` covers those of its `files`."""

    name: str
    revision: str | None
    sha256: str
    files: dict[str, str]

    def __str__(self) -> str:
        return self.name + (f" at revision {self.revision}" if self.revision else "")


class SequenceMetadata(FrozenModel):
    """What a scorer of sequences stores about its training data.

    Attributes:
        step: The median time between rows.
        baseline_window: A normal window, against which explanations compare.
        forecast_columns: The columns of the feature matrix that the SRNN forecasts.
        interval_scale: The factor that calibrates the width of the forecast intervals.
    """

    step: float
    baseline_window: list[list[float]] = stored_as("ordinary")
    forecast_columns: list[int] = stored_as("followed")
    interval_scale: float = stored_as("stretch", 1)


class Manifest(FrozenModel):
    """The content of `manifest.json`. `graphs` maps each name to the SHA-256 of NAME.onnx."""

    format: int = MANIFEST_FORMAT_VERSION
    candidate: str
    table: Schema
    features: FeatureTransformer
    graphs: dict[Annotated[str, StringConstraints(pattern=r"^\w+$")], str]
    false_alarm_rate: float
    calibration: Calibration
    backbone: BackboneMetadata | None = omit_if_default(None)
    sequence: SequenceMetadata | None = omit_if_default(None)

    def to_json_bytes(self) -> bytes:
        """Return the bytes of `manifest.json`, whose SHA-256 identifies the model."""
        return encode_json(self.model_dump(mode="json"))


def write_model(directory: Path, manifest: Manifest, graphs: dict[str, bytes]) -> None:
    """Write `manifest` and its ONNX `graphs` into `directory`.

    Raises:
        StateError: `directory` is a file, or contains files that are not a scorer's.
    """
    if directory.is_file():
        raise StateError(
            f"{directory} is a file; a scorer is saved as a directory", code="invalid_output_path"
        )
    if directory.is_dir() and any(directory.iterdir()) and not _is_scorer_directory(directory):
        raise StateError(
            f"{directory} contains other files; choose a new or empty directory",
            code="directory_not_empty",
        )
    for name, graph in graphs.items():
        write_bytes(directory / f"{name}.onnx", graph)
    write_bytes(directory / MANIFEST_FILENAME, manifest.to_json_bytes())


def read_model(directory: Path, digest: str | None = None) -> tuple[Manifest, dict[str, bytes]]:
    """Return the manifest and the ONNX graphs in `directory`.

    `digest` is the expected SHA-256 of the manifest, if it is known.

    Raises:
        StateError: There is no manifest, or it has a newer format.
        IntegrityError: A file is missing, invalid or altered.
    """
    path = directory / MANIFEST_FILENAME
    if not digest and not path.is_file():
        raise StateError(
            f"{directory} is not a saved scorer: it has no {MANIFEST_FILENAME}",
            code="missing_manifest",
        )
    try:
        manifest = Manifest.model_validate_json(
            read_verified_bytes(path, digest) if digest else path.read_bytes()
        )
    except ValidationError as error:
        _check_format_version(path)
        raise IntegrityError(
            f"{path} is not a scorer's manifest: {error.errors()[0]['msg']}",
            code="invalid_manifest",
        ) from None
    if manifest.format != MANIFEST_FORMAT_VERSION:
        _check_format_version(path)
    graphs = {
        name: read_verified_bytes(directory / f"{name}.onnx", sha256)
        for name, sha256 in manifest.graphs.items()
    }
    return manifest, graphs


def _check_format_version(path: Path) -> None:
    stored = read_json(path)
    if (
        isinstance(stored, dict)
        and stored.get("format", MANIFEST_FORMAT_VERSION) != MANIFEST_FORMAT_VERSION
    ):
        raise StateError(
            f"{path} has format {stored['format']}; it needs a newer oddmill",
            code="unsupported_format_version",
        )


def _is_scorer_directory(directory: Path) -> bool:
    return (
        all(
            file.name == MANIFEST_FILENAME or file.suffix == ".onnx" for file in directory.iterdir()
        )
        and (directory / "score.onnx").exists()
    )
