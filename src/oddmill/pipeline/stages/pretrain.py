"""Pretrain: train each self-supervised encoder, and store its weights and loss curve."""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oddmill.encoders.training import LossHistory
from oddmill.executor import TaskFailure
from oddmill.integrations.mlflow.tracking import MetricPoint
from oddmill.io.files import read_json, recreate_directory, write_bytes, write_json
from oddmill.pipeline.tasks import ParamsAndMetrics, TrackedTasks
from oddmill.progress import track_progress
from oddmill.project.context import Project
from oddmill.project.paths import ENCODERS_DIRECTORY, SCENE_DIRECTORY
from oddmill.training.auxiliary import FAILURE_FILE_NAME
from oddmill.training.model_search import ModelSearch, PretrainingResult
from oddmill.training.search_spec import SearchSpec

logger = logging.getLogger("oddmill")

type FoldWeights = list[dict[str, np.ndarray]]
"""The state dict of an encoder for each cross-validation fold."""

_REPORT_FILE = "encoders.json"


def pretrain(project: Project, tasks: TrackedTasks, search_spec: SearchSpec) -> None:
    """Train the candidates' encoders and the scene models. Failures are stored, not raised."""
    directory = recreate_directory(project.root / ENCODERS_DIRECTORY)
    search = search_spec.search

    has_output = search.pretrained_encoder_names or search.backbone or search.notes
    logger.info("pretrain:" if has_output else "pretrain: no candidate needs an encoder")
    for note in search.notes:
        logger.info(f"  {note}")
    if search.backbone:
        logger.info(f"  backbone: {search.backbone}")
        tasks.tracker.log_batch(
            {f"backbone.{key}": value for key, value in search.backbone if key != "files" and value}
        )
    if search.trainers[0].precomputes_inputs:
        task_name = f"prepare {search.schema.traits.row_noun}"
        tasks.executor.run_task(task_name, search.precompute_inputs)

    report: dict[str, Any] = {}
    inputs = [(name, name) for name in search.pretrained_encoder_names]
    results = tasks.train_all("encoder", _pretrain_encoder, search_spec, inputs, _describe_encoder)
    for task_result in track_progress(results, "encoder", len(inputs)):
        name = task_result.name
        if isinstance(task_result, TaskFailure):
            report[name] = {"failure": task_result.message}
            continue
        result, _ = task_result.value
        arrays: dict[str, Any] = {
            f"{fold_index}/{key}": array
            for fold_index, state_dict in enumerate(result.weights)
            for key, array in state_dict.items()
        }
        np.savez(directory / f"{name}.npz", **arrays)
        report[name] = {"history": asdict(result.history), "effective_rank": result.effective_rank}
        logger.info(
            f"  {name}: {_format_losses(result.history)}, effective rank"
            f" {result.effective_rank:.1f}"
        )
    write_json(directory / _REPORT_FILE, report)
    _train_scene_models(tasks, search, project.root / SCENE_DIRECTORY)


def get_loss_metrics(history: LossHistory) -> list[MetricPoint]:
    """Return the training and held-out loss curves of `history` as MLflow metric points."""
    curves = {"training_loss": history.training, "held_out_loss": history.held_out}
    return [
        (name, loss, step)
        for name, losses in curves.items()
        for loss, step in zip(losses, history.steps, strict=True)
    ]


def read_encoders(
    project: Project, search: ModelSearch
) -> tuple[dict[str, Any], dict[str, FoldWeights]]:
    """Return the pretraining report and the weights of each successful encoder, by name."""
    directory = project.root / ENCODERS_DIRECTORY
    report = read_json(directory / _REPORT_FILE)
    weights: dict[str, FoldWeights] = {}
    for name, entry in report.items():
        if "failure" in entry:
            continue
        weights[name] = [{} for _ in search.trainers]
        with np.load(directory / f"{name}.npz") as archive:
            for key, array in archive.items():
                fold_index, _, parameter_name = key.partition("/")
                weights[name][int(fold_index)][parameter_name] = array
    return report, weights


def restore_encoders(project: Project, search: ModelSearch) -> dict[str, Any]:
    """Load the pretrained encoders into `search`, and return the pretraining report."""
    report, weights = read_encoders(project, search)
    for name, fold_weights in weights.items():
        search.restore_encoder(name, fold_weights)
    return report


def _pretrain_encoder(
    search_spec: SearchSpec, name: str
) -> tuple[PretrainingResult, dict[str, Any]]:
    search = search_spec.search
    return search.pretrain_encoder(name), search.trainers[0].encoders[name].get_params()


def _describe_encoder(
    name: str, output: tuple[PretrainingResult, dict[str, Any]]
) -> ParamsAndMetrics:
    result, params = output
    return params, [*get_loss_metrics(result.history), ("effective_rank", result.effective_rank, 0)]


def _train_scene_models(tasks: TrackedTasks, search: ModelSearch, directory: Path) -> None:
    """The files written to `directory` become the version's `record/scene/`."""
    training = search.create_auxiliary_training()
    if training is None:
        return

    def describe_model(name: str, history: LossHistory) -> ParamsAndMetrics:
        logger.info(f"  scene {name}: {_format_losses(history)}")
        return training.parameters, get_loss_metrics(history)

    for name, train_model in training.steps.items():
        result = tasks.train_locally(f"scene {name}", train_model, partial(describe_model, name))
        if isinstance(result, TaskFailure):
            write_json(directory / FAILURE_FILE_NAME, {"model": name, "failure": result.message})
            return
    for name, content in training.files.items():
        write_bytes(directory / name, content)


def _format_losses(history: LossHistory) -> str:
    losses = history.held_out
    return f"held-out loss {losses[0]:.3g} to {min(losses[1:]):.3g}"
