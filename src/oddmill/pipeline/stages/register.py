"""Register: store each model and its provenance in MLflow, and its digests in the ledger."""

import logging
from functools import cached_property
from typing import Any

from oddmill.audit.environment import describe_environment
from oddmill.errors import SettingsError, StateError
from oddmill.inference.scorer import Scorer
from oddmill.integrations.mlflow.registry import save_model
from oddmill.io.files import encode_json, hash_file, hash_json, sync_files, write_json
from oddmill.pipeline.artifacts import TrainedModelArtifact, list_segment_artifacts
from oddmill.pipeline.params import get_model_settings
from oddmill.pipeline.tasks import TrackedTasks
from oddmill.progress import track_progress
from oddmill.project.context import Project
from oddmill.project.factories import open_mlflow_store
from oddmill.project.paths import (
    ADMITTED_FILE,
    ENCODERS_DIRECTORY,
    REGISTERED_FILE,
    SCENE_DIRECTORY,
    SELECTED_MODEL_DIRECTORY,
    VALIDATION_FILE,
)
from oddmill.registry.batches import read_admitted_data
from oddmill.registry.ledger.details import Registration
from oddmill.registry.ledger.entries import Change
from oddmill.registry.versions import RECORD_DIRECTORY, Version, VersionRegistry
from oddmill.settings import validate_settings

logger = logging.getLogger("oddmill")

_MAX_TAG_LENGTH = 5_000


def register(project: Project, tasks: TrackedTasks) -> None:
    """Register the pooled model and each segment model, and write their version numbers."""
    registrar = ModelRegistrar(project, tasks)
    pooled_artifact = TrainedModelArtifact(
        project.root / SELECTED_MODEL_DIRECTORY, read_admitted_data(project).digest
    )
    pooled_number, pooled_scorer = registrar.register_artifact(pooled_artifact)
    if pooled_scorer:
        calibration = _describe_calibration(pooled_scorer)
        logger.info(f"register: {project.settings.name} version {pooled_number}; {calibration}")
    else:
        logger.info(f"register: the scorer is the same as version {pooled_number}")

    segment_numbers: dict[str, int] = {}
    new_numbers: list[int] = []
    for artifact in track_progress(list_segment_artifacts(project), "version"):
        number, scorer = registrar.register_artifact(artifact)
        segment_numbers[artifact.segment] = number
        if scorer:
            new_numbers.append(number)
    if new_numbers:
        first = new_numbers[0]
        last = new_numbers[-1]
        number_range = f"version {first}" if first == last else f"versions {first} to {last}"
        logger.info(f"  per {project.settings.data_schema.per}: {number_range}")
    registered: dict[str, Any] = {"version": pooled_number}
    if segment_numbers:
        registered["sites"] = segment_numbers
    write_json(project.root / REGISTERED_FILE, registered)


class ModelRegistrar:
    """Registers the versions of one run, and computes their shared record files once.

    Raises:
        SettingsError: `name` changed, or belongs to another project's model in MLflow.
    """

    def __init__(self, project: Project, tasks: TrackedTasks) -> None:
        self.project = project
        self.tasks = tasks
        self.settings = project.settings
        self.versions = VersionRegistry(project)
        self.latest_version_number = self.versions.get_latest_number()
        self._check_model_name()

    def register_artifact(self, artifact: TrainedModelArtifact) -> tuple[int, Scorer | None]:
        """Register `artifact`, unless the champion or the latest version has the same digests.

        Returns:
            The version number and, if the version is new, its scorer.
        """
        versions = self.versions.for_segment(artifact.segment)
        scorer = Scorer.from_directory(artifact.directory / "scorer")
        scorer = scorer.with_false_alarm_rate(self.settings.false_alarm_rate)
        digests = {
            "scorer": scorer.digest,
            "detector": hash_json(scorer.manifest.model_dump(include={"features", "graphs"})),
            "data": artifact.data_digest,
            "settings": hash_json(get_model_settings(self.settings)),
        }
        state = versions.ledger.get_state()
        for number in filter(None, (state.champion, state.latest)):
            registration = versions.get_version(number).registration
            is_identical = registration.model_dump(include=set(digests)) == digests
            if is_identical and not versions.is_retired(number):
                return number, None
        record = self._shared_record | self._read_artifact_record(artifact)
        digests["code"] = self._environment["code"]
        return self._create_version(artifact.segment, scorer, digests, record), scorer

    def register_with_current_rate(self, champion: Version) -> int:
        """Register `champion` with the configured `false_alarm_rate`, and return the new number."""
        rate = self.settings.false_alarm_rate
        scorer = champion.load_scorer().with_false_alarm_rate(rate)
        settings = champion.read_record("settings") | {"false_alarm_rate": rate}
        record = {
            file.removeprefix(f"{RECORD_DIRECTORY}/"): champion.read_file(file)
            for file in champion.registration.files
            if file.startswith(f"{RECORD_DIRECTORY}/")
        }
        record["settings.json"] = encode_json(settings)
        digests = champion.registration.model_dump(include={"detector", "data", "code"}) | {
            "scorer": scorer.digest,
            "settings": hash_json(get_model_settings(validate_settings(settings))),
        }
        return self._create_version(champion.segment, scorer, digests, record)

    def _check_model_name(self) -> None:
        name = self.settings.name
        if self.latest_version_number:
            old_name = self.versions.get_version(self.latest_version_number).registration.name
            if old_name != name:
                raise SettingsError(
                    f"name cannot change after a version is registered; it was {old_name!r}",
                    code="name_changed",
                )
        elif self.project.storage and open_mlflow_store(self.project).get_aliases(name):
            raise SettingsError(
                f"MLflow has an active model {name!r} that is not in this ledger; choose another"
                " `name`",
                code="name_conflict",
            )

    def _create_version(
        self, segment: str, scorer: Scorer, digests: dict[str, str], record: dict[str, bytes]
    ) -> int:
        project = self.project
        run_id = self.tasks.tracker.run_id
        artifact_root = project.paths.mlflow / "artifacts" / run_id / "artifacts"
        model_directory = artifact_root / f"model-{len(list(artifact_root.glob('model-*'))) + 1}"
        save_model(
            model_directory,
            scorer,
            {f"{RECORD_DIRECTORY}/{name}": data for name, data in record.items()},
        )
        files = sorted(file for file in model_directory.rglob("*") if file.is_file())
        registration = Registration(
            name=self.settings.name,
            path=model_directory.relative_to(project.root).as_posix(),
            files={file.relative_to(model_directory).as_posix(): hash_file(file) for file in files},
            candidate=scorer.manifest.candidate,
            mlflow_run=run_id,
            prefect_run=self.tasks.flow_run_id,
            **digests,
        )
        sync_files(files)
        if project.storage:
            project.storage.upload_files(
                {file.relative_to(project.root).as_posix(): file for file in files}
            )
        tags = {f"sha256.{name}": digest for name, digest in digests.items() if name != "code"}
        if segment:
            tags["site"] = segment[:_MAX_TAG_LENGTH]
        store = open_mlflow_store(project)
        number = store.create_version(
            self.settings.name, f"{run_id}/artifacts/{model_directory.name}", run_id, tags
        )
        if number <= self.latest_version_number:
            raise StateError(
                f"MLflow is missing versions that are in the ledger; restore {store.address}",
                code="missing_mlflow_versions",
            )
        self.versions.for_segment(segment).ledger.append_entry(
            lambda state, _: Change("register", number, registration, state.replace(latest=number))
        )
        if not segment:
            self.tasks.tracker.log_batch(tags={"version": str(number)})
        return number

    @cached_property
    def _environment(self) -> dict[str, Any]:
        return describe_environment(self.project.root)

    @cached_property
    def _shared_record(self) -> dict[str, bytes]:
        project = self.project
        return {
            "oddmill.yaml": project.paths.settings_file.read_bytes(),
            "contract.json": project.paths.contract_file.read_bytes(),
            "data.json": (project.root / ADMITTED_FILE).read_bytes(),
            "validation.json": (project.root / VALIDATION_FILE).read_bytes(),
            "settings.json": encode_json(self.settings.model_dump(mode="json")),
            "environment.json": encode_json(self._environment),
            "encoders.json": encode_json({}),
        }

    def _read_artifact_record(self, artifact: TrainedModelArtifact) -> dict[str, bytes]:
        files = {"evaluation.json": artifact.directory / "evaluation.json"}
        if not artifact.segment:
            root = self.project.root
            files |= {"encoders.json": root / ENCODERS_DIRECTORY / "encoders.json"}
            files |= {plot.name: plot for plot in (artifact.directory / "plots").iterdir()}
            files |= {f"scene/{file.name}": file for file in (root / SCENE_DIRECTORY).glob("*")}
        return {name: path.read_bytes() for name, path in files.items()}


def _describe_calibration(scorer: Scorer) -> str:
    calibration = scorer.manifest.calibration
    rate = scorer.false_alarm_rate
    text = (
        f"calibrated on {len(calibration.scores):,} {scorer.manifest.table.traits.row_noun} for"
        f" {100 * rate:.3g}% false alarms"
    )
    if rate > scorer.manifest.false_alarm_rate:
        text += ", the minimum for this sample size"
    if calibration.removed:
        text += f" (an estimate; likely anomalies removed: {len(calibration.removed):,})"
    return text
