"""Locates the pretrained backbone in a directory or the Hub's cache, or downloads it."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from oddmill.errors import BackboneUnavailableError, SettingsError
from oddmill.inference.manifest import BackboneMetadata
from oddmill.io.files import hash_file, hash_json
from oddmill.settings import ImageSettings, Settings

_CONFIG_FILE = "config.json"
_FILE_PATTERNS = [_CONFIG_FILE, "preprocessor_config.json", "model*.safetensors*"]
_RETRY_SECONDS = 600
_MAX_TIMEOUT_SECONDS = 86_400


class BackboneFiles(NamedTuple):
    """A pretrained model on disk. `metadata` has the digests of its files."""

    metadata: BackboneMetadata
    directory: Path


class _DownloadFailure(NamedTuple):
    """`retry_time` is a value of `time.monotonic`."""

    message: str
    retry_time: float


# Both are keyed by name and revision, and exist because one run looks up the backbone repeatedly.
# Failures expire, since a worker or a notebook can outlive a network outage.
_hub_backbones: dict[tuple[str, str | None], BackboneFiles] = {}
_download_failures: dict[tuple[str, str | None], _DownloadFailure] = {}


def find_backbone(settings: Settings, base_directory: Path) -> BackboneFiles:
    """Return the files of `images.backbone`. A relative path starts at `base_directory`.

    Raises:
        BackboneUnavailableError: It is disabled, does not fit the images, or cannot be downloaded.
        SettingsError: It does not exist, or lacks a required file.
    """
    images = settings.images
    if images.backbone.lower() == "none":
        raise BackboneUnavailableError("images.backbone is none", code="backbone_disabled")
    if images.channels != 3:
        raise BackboneUnavailableError(
            f"a backbone requires 3 channels, and images.channels is {images.channels}",
            code="channel_mismatch",
        )
    directory = base_directory / Path(images.backbone).expanduser()
    if directory.is_dir():
        return inspect_backbone(images.backbone, None, directory)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", images.backbone):
        raise SettingsError(
            f"images.backbone: {images.backbone!r} is neither a directory nor a model name such as"
            f" {ImageSettings().backbone}",
            code="unknown_backbone",
        )
    return _get_hub_backbone(images.backbone, images.revision)


def inspect_backbone(name: str, revision: str | None, directory: Path) -> BackboneFiles:
    """Hash the model files in `directory`, and record them under `name` and `revision`.

    Raises:
        SettingsError: The configuration or the weights are missing.
    """
    paths = {path.name: path for pattern in _FILE_PATTERNS for path in directory.glob(pattern)}
    has_weights = any(file_name.endswith(".safetensors") for file_name in paths)
    if _CONFIG_FILE not in paths or not has_weights:
        raise SettingsError(
            f"images.backbone: {name} must contain config.json and model.safetensors",
            code="invalid_backbone",
        )
    digests = {file_name: hash_file(path) for file_name, path in sorted(paths.items())}
    metadata = BackboneMetadata(
        name=name, revision=revision, sha256=hash_json(digests), files=digests
    )
    return BackboneFiles(metadata, directory)


def _get_hub_backbone(name: str, revision: str | None) -> BackboneFiles:
    key = (name, revision)
    if key not in _hub_backbones:
        failure = _download_failures.get(key)
        if failure and time.monotonic() <= failure.retry_time:
            raise BackboneUnavailableError(failure.message, code="download_failed")
        try:
            _hub_backbones[key] = _fetch_from_hub(name, revision)
        except BackboneUnavailableError as error:
            retry_time = time.monotonic() + _RETRY_SECONDS
            _download_failures[key] = _DownloadFailure(str(error), retry_time)
            raise
    return _hub_backbones[key]


def _fetch_from_hub(name: str, revision: str | None) -> BackboneFiles:
    from huggingface_hub import constants, errors, snapshot_download, try_to_load_from_cache

    # The environment variable has no effect if the caller imported this library first.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # A huge value in the environment, meant as no limit, overflows the HTTP client's selector.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # A cached copy is used without contacting the Hub, so that scheduled runs keep their revision.
    config_path = try_to_load_from_cache(name, _CONFIG_FILE, revision=revision)
    if isinstance(config_path, str):
        directory = Path(config_path).parent
        with suppress(SettingsError):
            return inspect_backbone(name, directory.name, directory)
    try:
        directory = Path(snapshot_download(name, revision=revision, allow_patterns=_FILE_PATTERNS))
    except Exception as error:
        not_found_errors = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
        if isinstance(error, not_found_errors) and (revision or name != ImageSettings().backbone):
            model = f"{name} at revision {revision}" if revision else name
            raise SettingsError(
                f"images.backbone: the Hugging Face Hub has no model {model}",
                code="unknown_backbone",
            ) from error
        raise BackboneUnavailableError(
            f"{name} could not be downloaded ({type(error.__cause__ or error).__name__})",
            code="download_failed",
        ) from None
    return inspect_backbone(name, directory.name, directory)
