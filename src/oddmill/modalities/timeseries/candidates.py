"""The candidates that compete on time series."""

from oddmill.training.candidates import CandidateSet, EnsembleMember

_DEFAULT_DETECTORS = ("next-step", "mahalanobis", "local-residual", "extremes")
_ALTERNATIVES = (*_DEFAULT_DETECTORS, "knn", "gmm", "random-features", "iforest", "infonce+knn")


def get_default_candidates(known_anomalies: int) -> CandidateSet:
    """Return the default ensemble and its alternatives. Labelled anomalies add `trees`."""
    members = tuple(
        (EnsembleMember(name), 1 / len(_DEFAULT_DETECTORS)) for name in _DEFAULT_DETECTORS
    )
    return CandidateSet(members, ("trees",) if known_anomalies else (), _ALTERNATIVES)
