"""The Python interface: `fit` and `load`."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from oddmill.errors import DataError, SettingsError
from oddmill.inference.router import ScorerRouter
from oddmill.inference.scorer import Scorer
from oddmill.io.strings import normalize_category
from oddmill.io.table import Table
from oddmill.project.context import Project
from oddmill.project.paths import SETTINGS_FILE

if TYPE_CHECKING:
    from oddmill.settings import Settings


def fit(
    frame: pd.DataFrame | str | os.PathLike[str],
    label: str | None = None,
    seed: int = 0,
    *,
    normal: Any = None,
    id: str | None = None,
    group: str | None = None,
    time: str | None = None,
    series: str | None = None,
    ordered: bool | None = None,
    ignore: Sequence[str] = (),
    **settings: Any,
) -> Scorer:
    """Train a scorer with the candidates and the model selection of `oddmill run`.

    No project is created and nothing is tracked. Notes about the training are issued as warnings.

    Args:
        frame: The training rows, or the path of a directory of images or clips, or of a table that
            lists them.
        label: The column of labels. A missing value means unknown, `normal` means normal, and any
            other value is a known anomaly.
        seed: The seed of all random draws.
        normal: The label of normal rows. By default, 0 or false.
        id: The column that identifies a row. It is not a feature.
        group: The column whose equal values keep rows in the same split. It is not a feature.
        time: The column of timestamps or step numbers.
        series: The column that separates the series of a sequence.
        ordered: Whether the rows are a sequence in the order of `time`. By default, this is
            inferred from the data.
        ignore: The columns of a DataFrame that are not features.
        **settings: Keys of `oddmill.yaml`, such as `false_alarm_rate=0.001` or
            `training={"budget": 60}`.

    Returns:
        The calibrated scorer. Its `evaluation` contains the leaderboard.

    Raises:
        SettingsError: A setting is unknown or invalid.
        DataError: The data is unreadable, lacks a named column or has too few rows.
        TrainingError: No candidate could be trained.
    """
    from oddmill.dataset.ingestion import ingest_in_memory
    from oddmill.training.finalization import train_scorer
    from oddmill.training.model_search import ModelSearch
    from oddmill.training.sampling import sample_training_rows

    arguments = {
        "label": label,
        "id": id,
        "group": group,
        "time": time,
        "normal": normalize_category(normal),
        "series": series,
        "ordered": normalize_category(ordered),
    }
    data = settings.pop("data", {}) | {
        key: str(value) for key, value in arguments.items() if value is not None
    }
    config = settings | {"seed": seed, "data": data}
    with ExitStack() as stack:
        if isinstance(frame, pd.DataFrame):
            table, validated_settings = _prepare_frame(
                frame, config, [ignore] if isinstance(ignore, str) else ignore
            )
        elif ignore:
            raise SettingsError(
                "ignore names columns, so it needs a DataFrame", code="invalid_option"
            )
        else:
            table, validated_settings = _prepare_files(frame, config, stack)
        rows = ingest_in_memory(
            table, validated_settings.data_schema, validated_settings.validation.max_quarantined
        )
        scorer, evaluation = train_scorer(
            ModelSearch(sample_training_rows(rows, validated_settings), validated_settings)
        )
    for note in evaluation.notes:
        warnings.warn(note, stacklevel=2)
    scorer.evaluation = evaluation
    return scorer


def _prepare_frame(
    frame: pd.DataFrame, config: dict[str, Any], ignore: Sequence[str]
) -> tuple[Table, Settings]:
    from oddmill.dataset.config_inference import infer_config

    table = Table("the frame", frame.rename(columns=str).reset_index(drop=True))
    return table, infer_config([table], config, ignore)[0]


def _prepare_files(source: Any, config: dict[str, Any], stack: ExitStack) -> tuple[Table, Settings]:
    from oddmill.modalities.files.config_inference import infer_file_config
    from oddmill.modalities.files.source import FileSource

    if not isinstance(source, str | os.PathLike):
        raise DataError(
            f"frame must be a pandas DataFrame or a path, got {type(source).__name__}",
            code="invalid_input_type",
        )
    path = Path(source).expanduser().resolve()
    settings = infer_file_config(path, config, [])
    if settings is None:
        raise DataError(
            f"{path} contains no images or clips; pass a table as a pandas DataFrame",
            code="empty_source",
        )
    cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="oddmill-")))
    file_source = FileSource(path, settings.data_schema, settings.data.paths, (), cache)
    return file_source.read_manifest(path.name), settings


def load(path: str | os.PathLike[str], version: int | None = None) -> Scorer | ScorerRouter:
    """Load a scorer, and verify the digests of its files.

    Args:
        path: A directory that `Scorer.save` wrote, or that of a project.
        version: The version of the project to load. By default, the champion.

    Returns:
        A `Scorer` or, for a project with `data.per` and no `version`, a `ScorerRouter` of all its
        champions.

    Raises:
        StateError: `path` contains no scorer or project, the version or champion does not exist, or
            the model needs a newer oddmill.
        IntegrityError: A file of the model is missing or altered.
        SettingsError: The project's `oddmill.yaml` is invalid.
    """
    directory = Path(path).expanduser()
    if version is None and not (directory / SETTINGS_FILE).exists():
        return Scorer.from_directory(directory)
    from oddmill.registry.versions import VersionRegistry

    versions = VersionRegistry(Project.open(directory))
    if version is not None:
        return versions.load_scorer(version)
    router = versions.load_router()
    return router if router.segment_column else router.pooled_scorer
