"""The parameters of each stage: the settings and code that it depends on, beside its files."""

from importlib import metadata
from typing import Any

from oddmill.dataset.snapshot import Snapshot
from oddmill.errors import BackboneUnavailableError
from oddmill.io.files import hash_json
from oddmill.io.source_digest import hash_modules
from oddmill.project.context import Project
from oddmill.registry.batches import get_batch_decisions, list_label_partitions
from oddmill.registry.ledger.store import Ledger
from oddmill.settings import Settings
from oddmill.training.candidates import parse_candidate
from oddmill.training.methods import find_plugin_methods, get_built_in_methods

_DATA_MODULES = ("oddmill.io", "oddmill.inference", "oddmill.dataset")
_TRAINING_MODULES = ("oddmill.encoders", "oddmill.detectors", "oddmill.training")
_VALIDATION_MODULES = (
    "oddmill.validation",
    "oddmill.pipeline.blocked_rows",
    "oddmill.pipeline.segment_screening",
    "oddmill.pipeline.stages.validate",
    "oddmill.registry.batches",
)
_TRAINING_LIBRARIES = ("numpy", "scikit-learn", "torch")


def compute_ingestion_digest(project: Project) -> str:
    """Return a digest of the schema, labels and code that determine a source's rows."""
    settings = project.settings
    code_digest = hash_modules("oddmill.pipeline.stages.ingest", "oddmill.labeling.store")
    label_digests = [partition.sha256 for partition in list_label_partitions(Ledger(project))]
    schema = settings.data_schema.model_dump(exclude={"normal"})
    return hash_json([schema, label_digests, code_digest, _hash_data_code(settings)])


def get_model_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that affect a scorer."""
    names = {"seed", "false_alarm_rate", "assume_clean", "training", "window"}
    shared = settings.model_dump(mode="json", include=names)
    return shared | _get_modality_settings(settings) | {"table": _hash_schema(settings)}


def compute_stage_params(project: Project, snapshot: Snapshot) -> dict[str, Any]:
    """Return the parameters of each stage by its name. DVC reruns a stage if they change."""
    settings = project.settings
    training = settings.training
    modality = settings.modality
    backbone_digest = _find_backbone_digest(project)
    default_members = modality.get_default_candidates(1, bool(backbone_digest)).default_members
    candidates = [parse_candidate(name, default_members) for name in training.candidates]
    plugins = find_plugin_methods(candidates, modality.name)
    data_code_digest = _hash_data_code(settings)
    training_code_inputs = [
        data_code_digest,
        hash_modules(*_TRAINING_MODULES, *(entry.module.partition(".")[0] for entry in plugins)),
        [entry.value for entry in plugins],
        [metadata.version(name) for name in _TRAINING_LIBRARIES],
    ]

    def hash_training_code(*modules: str) -> str:
        return hash_json([training_code_inputs, hash_modules(*modules)])

    training_params = {
        "seed": settings.seed,
        "assume_clean": settings.assume_clean,
        "table": _hash_schema(settings),
        "max_rows": training.max_rows,
        "drop_clusters": training.drop_clusters,
        "backbone": backbone_digest,
        **_get_modality_settings(settings),
    }
    fit_params = training_params | training.model_dump(exclude={"hide_types"})
    encoder_names = sorted({name for candidate in candidates for name in candidate.encoder_names})
    detectors = get_built_in_methods("detectors", modality.name)
    decisions = get_batch_decisions(Ledger(project), snapshot.batches)
    return {
        "validate": {
            **settings.validation.model_dump(),
            "table": _hash_schema(settings),
            "window": settings.window.model_dump(),
            "settled": {
                batch_id: hash_json(decision.to_json())[:12]
                for batch_id, decision in decisions.items()
                if decision.status in ("accepted", "excluded") or decision.rollback
            },
            "unique_ids": settings.data.unique_ids,
            "code": hash_json([data_code_digest, hash_modules(*_VALIDATION_MODULES)]),
        },
        "pretrain": {
            **training_params,
            "encoders": encoder_names if candidates else training.budget,
            "methods": {
                name: parameters
                for name, parameters in training.methods.items()
                if name not in detectors
            },
            "code": hash_training_code("oddmill.pipeline.stages.pretrain"),
        },
        "fit": {**fit_params, "code": hash_training_code("oddmill.pipeline.stages.fit")},
        "evaluate": {
            **fit_params,
            "hide_types": training.hide_types and settings.false_alarm_rate,
            "code": hash_training_code(
                "oddmill.pipeline.stages.evaluate", "oddmill.pipeline.segment_training"
            ),
            "per": settings.per.model_dump() if settings.data.per else None,
        },
        "register": {
            "name": settings.name,
            "settings": hash_json(get_model_settings(settings)),
            "code": hash_modules(
                "oddmill.inference",
                "oddmill.integrations.mlflow",
                "oddmill.pipeline.stages.register",
            ),
        },
    }


def _hash_data_code(settings: Settings) -> str:
    return hash_modules(*_DATA_MODULES, *settings.modality.source_packages)


def _get_modality_settings(settings: Settings) -> dict[str, Any]:
    section = settings.modality.traits.config_section
    return settings.model_dump(mode="json", include={section}) if section else {}


def _find_backbone_digest(project: Project) -> str | None:
    """Return None if it is unavailable, so that training reruns once it becomes available."""
    try:
        backbone = project.settings.modality.find_backbone(project.settings, project.root)
    except BackboneUnavailableError:
        return None
    return backbone.metadata.sha256 if backbone else None


def _hash_schema(settings: Settings) -> str:
    schema = settings.data_schema
    return hash_json([list(schema.features), schema.model_dump()])
