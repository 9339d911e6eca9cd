"""The candidates that compete on images."""

from oddmill.training.candidates import CandidateSet, EnsembleMember

_SELF_SUPERVISED_ENCODERS = ("rotation", "infonce", "autoencoder")
_BACKBONE_ENSEMBLE = (
    (EnsembleMember("patch-memory", "backbone"), 0.7),
    (EnsembleMember("patch-mahalanobis", "backbone-shallow"), 0.3),
)
# These small networks vary much between seeds, and the pixel member reduces the variance.
_FALLBACK_ENSEMBLE = (
    (EnsembleMember("patch-memory", "rotation"), 1 / 3),
    (EnsembleMember("patch-mahalanobis", "infonce"), 1 / 3),
    (EnsembleMember("patch-memory", "pixels"), 1 / 3),
)


def get_default_candidates(known_anomalies: int, has_backbone: bool) -> CandidateSet:
    """Return the default ensemble and its alternatives. Labelled anomalies add `occl+gmm`."""
    default = _BACKBONE_ENSEMBLE if has_backbone else _FALLBACK_ENSEMBLE
    required = ["occl+gmm"] if known_anomalies else []
    alternatives = [f"{member.encoder}+{member.detector}" for member, _ in default]
    if has_backbone:
        alternatives.append("backbone+knn")
    else:
        required.append("autoencoder+patch-memory")
    alternatives.append("pixels+knn")
    alternatives += [
        f"{encoder}+{detector}"
        for detector in ("patch-memory", "knn", "patch-mahalanobis")
        for encoder in _SELF_SUPERVISED_ENCODERS
    ]
    return CandidateSet(default, tuple(required), tuple(alternatives))
