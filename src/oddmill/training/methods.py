"""The registry of encoders and detectors: built-in ones, and those from entry points."""

import difflib
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from oddmill.errors import SettingsError
from oddmill.modality import DEFAULT_MODALITY, get_modality
from oddmill.training.candidates import Candidate

type MethodFamily = Literal["encoders", "detectors"]

BUILT_IN_METHODS: dict[MethodFamily, dict[str, str]] = {
    "encoders": {
        "autoencoder": "autoencoder:Autoencoder",
        "infonce": "infonce:InfoNCE",
        "occl": "occl:OCCL",
    },
    "detectors": {
        "dagmm": "dagmm:DAGMM",
        "extremes": "extremes:Extremes",
        "gmm": "gmm:GaussianMixture",
        "icl": "icl:ICL",
        "iforest": "isolation_forest:IsolationForest",
        "knn": "knn:NearestNeighbours",
        "local-residual": "local_residual:LocalResidual",
        "lof": "lof:LocalOutlierFactor",
        "logistic": "logistic:Logistic",
        "mahalanobis": "mahalanobis:ShrunkMahalanobis",
        "masked": "masked:MaskedPrediction",
        "random-features": "random_features:RandomFeatures",
        "reconstruction": "reconstruction:Reconstruction",
        "resemblance": "resemblance:Resemblance",
        "trees": "trees:LabelledTrees",
    },
}


def get_built_in_methods(family: MethodFamily, modality: str) -> dict[str, str]:
    """Return each method's `module:Class` by name. A modality's own overrides a general one."""
    general = {
        name: f"oddmill.{family}.{target}" for name, target in BUILT_IN_METHODS[family].items()
    }
    return general | getattr(get_modality(modality), family)


def find_method(family: MethodFamily, name: str, modality: str) -> EntryPoint:
    """Return the entry point of the method `name`, without importing it.

    Raises:
        SettingsError: No built-in or installed method of `family` has that name.
    """
    group = f"oddmill.{family}"
    built_in = get_built_in_methods(family, modality)
    if name in built_in:
        return EntryPoint(name, built_in[name], group)
    plugins = entry_points(group=group)
    if name in plugins.names:
        return plugins[name]
    known_names = sorted({*built_in, *plugins.names})
    close_matches = difflib.get_close_matches(name, known_names, 1)
    hint = (
        f"did you mean {close_matches[0]!r}?"
        if close_matches
        else f"the {family} are {', '.join(known_names)}"
    )
    raise SettingsError(
        f"training: {name!r} is not among the {family}; {hint}", code="unknown_method"
    )


def get_method_family(name: str, modality: str) -> MethodFamily:
    """Return "encoders" if `name` is an encoder, and otherwise "detectors"."""
    encoders = {
        *get_built_in_methods("encoders", modality),
        *entry_points(group="oddmill.encoders").names,
    }
    return "encoders" if name in encoders else "detectors"


def make_method(
    family: MethodFamily,
    name: str,
    seed: int,
    parameters: Mapping[str, Any],
    modality: str = DEFAULT_MODALITY,
) -> Any:
    """Return an unfitted estimator with `parameters`, and with `seed` if it takes one.

    Raises:
        SettingsError: The method is unknown or cannot be imported, or a parameter is invalid.
    """
    entry_point = find_method(family, name, modality)
    try:
        method = entry_point.load()()
    except (ImportError, AttributeError) as error:
        raise SettingsError(
            f"training: {name!r} cannot be loaded: {error}", code="method_unavailable"
        ) from error
    defaults = method.get_params()
    for key, value in parameters.items():
        setting_name = f"training.methods.{name}.{key}"
        if key not in defaults:
            raise SettingsError(
                f"{setting_name} is not a setting; {name} takes {', '.join(defaults)}",
                code="unknown_setting",
            )
        expected_type = type(defaults[key])
        if expected_type in (int, float, str) and not isinstance(
            value, int | float if expected_type is float else expected_type
        ):
            raise SettingsError(
                f"{setting_name} must be of type {expected_type.__name__}"
                f" (default: {defaults[key]!r}), got {value!r}",
                code="invalid_setting",
            )
    return method.set_params(**({"seed": seed} if "seed" in defaults else {}) | dict(parameters))


def find_plugin_methods(candidates: list[Candidate], modality: str) -> list[EntryPoint]:
    """Return the entry points of the third-party methods that `candidates` use.

    Raises:
        SettingsError: A method is unknown.
    """
    used_methods: list[tuple[MethodFamily, str]] = [
        ("encoders", name) for candidate in candidates for name in candidate.encoder_names
    ]
    used_methods += [
        ("detectors", member.detector)
        for candidate in candidates
        for member, _ in candidate.members
    ]
    return [
        find_method(family, name, modality)
        for family, name in dict.fromkeys(used_methods)
        if name not in get_built_in_methods(family, modality)
    ]
