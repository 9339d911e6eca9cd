"""The default and alternative candidates for tables."""

from oddmill.training.candidates import CandidateSet, EnsembleMember

# Excluding contamination protects against anomalies in the training rows, but raises the scores of
# rare normal rows. The members that train on all rows rank true novelties above those.
LABEL_FREE_MEMBERS = (
    (EnsembleMember("random-features"), 0.35),
    (EnsembleMember("local-residual"), 0.5),
    (EnsembleMember("knn", parameters=(("k", 12), ("max_rows", 256), ("exact", False))), 0.2),
    (
        EnsembleMember(
            "lof",
            excludes_contamination=False,
            min_quantile=0.98,
            parameters=(("max_rows", 2_048),),
        ),
        0.7,
    ),
    (EnsembleMember("mahalanobis", excludes_contamination=False, min_quantile=0.998), 0.5),
)
LABELED_TREES = EnsembleMember("trees", excludes_contamination=False)
LABEL_AWARE_MEMBERS = (
    (LABELED_TREES, 0.5),
    (EnsembleMember("resemblance"), 0.12),
    (EnsembleMember("logistic"), 0.16),
    (EnsembleMember("gmm", "occl"), 0.08),
)
_CLASSIC_DETECTORS = ("knn", "mahalanobis", "gmm", "iforest")
_ALTERNATIVES = (
    *_CLASSIC_DETECTORS,
    *(
        f"{encoder}+{detector}"
        for encoder in ("infonce", "autoencoder")
        for detector in _CLASSIC_DETECTORS
    ),
    "reconstruction",
    "masked",
    "icl",
    "infonce+local-residual",
    "infonce+random-features",
    "autoencoder+local-residual",
    "dagmm",
)


def get_default_candidates(anomaly_count: int) -> CandidateSet:
    """Return the candidates for a table with `anomaly_count` labelled anomalies."""
    if not anomaly_count:
        return CandidateSet(LABEL_FREE_MEMBERS, (), _ALTERNATIVES)
    # More labels separate the label-aware scores further, so the label-free ones need more weight.
    label_free_weight = min(0.14 * max(anomaly_count / 10, 1) ** 0.25, 0.7)
    label_free_members = [
        (member, label_free_weight * weight) for member, weight in LABEL_FREE_MEMBERS
    ]
    return CandidateSet(
        (*LABEL_AWARE_MEMBERS, *label_free_members), (), ("occl+gmm", "trees", *_ALTERNATIVES)
    )
