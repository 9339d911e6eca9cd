"""Leave-one-type-out evaluation: how well models detect an anomaly type absent from training."""

import numpy as np
import pandas as pd

from oddmill.dataset.rows import Split
from oddmill.errors import SettingsError
from oddmill.inference.calibration import Calibration
from oddmill.training.candidates import DEFAULT_CANDIDATE, parse_candidate
from oddmill.training.model_search import ModelSearch, single_threaded_training
from oddmill.training.report import UnseenTypeResult

MAX_TYPES = 12
_MIN_ROWS = 5
# By displayed name: the candidate, and whether the default's members may use labels.
_MODELS = {
    "OCCL": ("occl+gmm", True),
    "binary classifier": ("trees", True),
    "one-class": (DEFAULT_CANDIDATE, False),
    "default": (DEFAULT_CANDIDATE, True),
}


def evaluate_unseen_types(search: ModelSearch) -> list[UnseenTypeResult]:
    """Return the error rates of each model when each anomaly type in turn is excluded.

    The threshold is set on the calibration split, and false alarms are counted on the selection
    split.

    Raises:
        SettingsError: The labels have fewer than two anomaly types.
    """
    sample = search.sample
    is_usable = search.sample.splits != Split.GATE
    type_counts = pd.Series(sample.anomaly_types[sample.is_anomalous & is_usable]).value_counts()
    if len(type_counts) < 2:
        raise SettingsError(
            f"training.hide_types needs at least 2 labelled anomaly types, got {len(type_counts)}",
            code="too_few_anomaly_types",
        )
    normal_masks = {split: ~sample.is_anomalous & (sample.splits == split) for split in Split}
    results = []
    for anomaly_type in type_counts[type_counts >= _MIN_ROWS].index[:MAX_TYPES]:
        is_unseen = is_usable & (sample.anomaly_types == anomaly_type)
        train_indices = np.flatnonzero(
            normal_masks[Split.TRAIN] | (sample.is_anomalous & is_usable & ~is_unseen)
        )
        trainer = search.create_trainer(train_indices[: search.settings.training.max_rows])
        inputs = [
            trainer.build_inputs(sample.feature_batch.take(np.flatnonzero(mask)[:5_000]))
            for mask in (normal_masks[Split.CALIBRATE], normal_masks[Split.SELECT], is_unseen)
        ]
        for model, (name, uses_labels) in _MODELS.items():
            anomaly_count = int(trainer.sample.is_anomalous.sum()) if uses_labels else 0
            default_members = search.modality.get_default_candidates(
                anomaly_count, bool(search.backbone)
            ).default_members
            with single_threaded_training():
                calibration_scores, normal_scores, anomalous_scores = map(
                    trainer.make_scoring_function(parse_candidate(name, default_members)), inputs
                )
            calibration = Calibration(scores=np.sort(calibration_scores).tolist())
            rate = calibration.get_achievable_rate(search.settings.false_alarm_rate)
            apcer = float((calibration.compute_p_values(anomalous_scores) > rate).mean())
            bpcer = float((calibration.compute_p_values(normal_scores) <= rate).mean())
            rates = {"apcer": apcer, "bpcer": bpcer, "acer": (apcer + bpcer) / 2}
            results.append(
                UnseenTypeResult(
                    type=anomaly_type, rows=len(anomalous_scores), model=model, **rates
                )
            )
    return results
