"""Retrains a version from its stored data and settings, without changing the project."""

import platform
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from oddmill.audit.environment import get_gpu_name, get_installed_packages
from oddmill.dataset.store import PartitionStore
from oddmill.errors import TrainingError
from oddmill.io.files import hash_bytes
from oddmill.io.source_digest import hash_modules
from oddmill.registry.data_versions import restore_partition
from oddmill.registry.versions import RECORD_DIRECTORY, Version, VersionRegistry
from oddmill.settings import Settings, validate_settings
from oddmill.training.auxiliary import AUXILIARY_DIRECTORY, FAILURE_FILE_NAME
from oddmill.training.finalization import train_scorer
from oddmill.training.model_search import ModelSearch
from oddmill.training.sampling import load_segment_training_rows

SCORE_TOLERANCE = 1e-5


def reproduce_version(versions: VersionRegistry, number: int) -> dict[str, Any]:
    """Retrain version `number`, and return a JSON report that compares both on its rows."""
    version = versions.get_active_version(number)
    stored = version.load_scorer()
    admitted = version.read_admitted_data()
    with tempfile.TemporaryDirectory(prefix="oddmill-reproduce-") as directory:
        for partition in admitted.partitions:
            restore_partition(versions.project, partition, Path(directory))
        store = PartitionStore(Path(directory), Path(directory, "cache"))
        settings = _read_training_settings(version)
        rows = load_segment_training_rows(store, admitted, settings, version.segment)
        search = ModelSearch(rows, settings, versions.project.root)
        retrained = train_scorer(search)[0]
        # Scoring the files that training did not read would take longer than the training.
        features = (
            search.held_out if search.schema.traits.is_file_backed else search.sample
        ).feature_batch
        differing_files = _find_differing_auxiliary_files(version, search)
        stored_scores, retrained_scores = (
            scorer.score_batch(features) for scorer in (stored, retrained)
        )

    max_difference = float(np.abs(stored_scores - retrained_scores).max())
    differing_flag_count = int(
        (
            stored.apply_threshold(stored_scores)[1]
            != retrained.apply_threshold(retrained_scores)[1]
        ).sum()
    )
    return {
        "version": number,
        "reproduced": max_difference <= SCORE_TOLERANCE
        and differing_flag_count == 0
        and not differing_files,
        "identical": retrained.digest == stored.digest and not differing_files,
        "rows": len(stored_scores),
        "largest_score_difference": max_difference,
        "flags_that_differ": differing_flag_count,
        "candidate": {"then": stored.manifest.candidate, "now": retrained.manifest.candidate},
        "differences": _compare_environment(version.read_record("environment")),
    } | ({"scene_files_that_differ": differing_files} if differing_files else {})


def _find_differing_auxiliary_files(version: Version, search: ModelSearch) -> list[str]:
    files = version.registration.files
    prefix = f"{RECORD_DIRECTORY}/{AUXILIARY_DIRECTORY}/"
    digests = {f.removeprefix(prefix): files[f] for f in files if f.startswith(prefix)}
    training = search.create_auxiliary_training() if digests else None
    if training is None:
        return []
    try:
        for step in training.steps.values():
            step()
    except TrainingError:
        return [] if FAILURE_FILE_NAME in digests else sorted(digests)
    retrained = {name: hash_bytes(content) for name, content in training.files.items()}
    return sorted(name for name in retrained | digests if retrained.get(name) != digests.get(name))


def _read_training_settings(version: Version) -> Settings:
    """Return the settings that `version` was trained with, pinned to its backbone revision."""
    settings = version.read_record("settings")
    backbone = version.read_record("evaluation").get("backbone")
    backbone_settings = {"revision": backbone["revision"]} if backbone else {"backbone": "none"}
    # A record without this key is from a training that dropped no clusters.
    settings["training"].setdefault("drop_clusters", False)
    return validate_settings(settings | {"images": settings.get("images", {}) | backbone_settings})


def _compare_environment(recorded: dict[str, Any]) -> list[str]:
    packages = get_installed_packages()
    pairs = {
        "oddmill's code": (recorded["code"][:12], hash_modules("oddmill")[:12]),
        "Python": (recorded["python"], platform.python_version()),
        "GPU": (recorded.get("gpu"), get_gpu_name()),
        "platform": (recorded["platform"], f"{platform.system()} {platform.machine()}"),
    } | {
        name: (recorded["packages"].get(name), packages.get(name))
        for name in sorted({*packages, *recorded["packages"]})
    }
    return [
        f"{name}: {old or 'absent'} then, {new or 'absent'} now"
        for name, (old, new) in pairs.items()
        if old != new
    ]
