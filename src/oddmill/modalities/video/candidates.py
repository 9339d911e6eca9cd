"""The default and alternative candidates for video."""

from oddmill.training.candidates import CandidateSet, EnsembleMember

# Three members of equal weight score the whole scene, new content, and per-cell behaviour. Any
# motion causes some prediction error, so that member contributes only above its 0.98 quantile.
_DEFAULT_MEMBERS = (
    (EnsembleMember("knn", "thumbnail", parameters=(("max_rows", 1_024),)), 1 / 3),
    (EnsembleMember("scene-memory"), 1 / 3),
    (EnsembleMember("cell-memory"), 1 / 3),
    (EnsembleMember("surprise", "next-frame", min_quantile=0.98), 1.0),
)
_ALTERNATIVES = (
    "scene-memory",
    "cell-memory",
    "next-frame+surprise",
    "thumbnail+knn",
    "thumbnail+mahalanobis",
    "next-frame+mahalanobis",
)
CANDIDATES = CandidateSet(_DEFAULT_MEMBERS, ("next-frame+knn",), _ALTERNATIVES)
