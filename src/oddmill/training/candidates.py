"""Candidates, which are weighted sums of detectors, and the syntax of their names."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from oddmill.errors import SettingsError

DEFAULT_CANDIDATE = "default"


@dataclass(frozen=True)
class EnsembleMember:
    """One detector of a candidate.

    Attributes:
        detector: The name of the detector.
        encoder: The encoder whose embeddings it takes. None selects the modality's default input.
        excludes_contamination: Whether it trains without the rows in the contamination mask.
        min_quantile: If set, only the excess over this quantile of its training scores counts.
        parameters: Overrides of the detector's parameters.
    """

    detector: str
    encoder: str | None = None
    excludes_contamination: bool = True
    min_quantile: float | None = None
    parameters: tuple[tuple[str, object], ...] = ()


type WeightedMembers = tuple[tuple[EnsembleMember, float], ...]


@dataclass(frozen=True)
class Candidate:
    """A weighted sum of members' scores. A blend also lists the `parts` that it is the mean of."""

    name: str
    members: WeightedMembers
    parts: tuple[Candidate, ...] = ()

    @property
    def encoder_names(self) -> list[str]:
        return list(dict.fromkeys(member.encoder for member, _ in self.members if member.encoder))


def parse_candidate(name: str, default_members: WeightedMembers = ()) -> Candidate:
    """Parse `default`, `DETECTOR`, `ENCODER+DETECTOR`, or several of those joined by `&`.

    Raises:
        SettingsError: `name` has none of these forms.
    """
    if "&" in name:
        return blend_candidates(
            [parse_candidate(part, default_members) for part in name.split("&")]
        )
    parts = [part.strip().lower() for part in name.split("+")]
    if parts == [DEFAULT_CANDIDATE]:
        return Candidate(DEFAULT_CANDIDATE, default_members)
    if len(parts) > 2 or not all(parts):
        raise SettingsError(
            f"training.candidates: {name!r} must be DETECTOR or ENCODER+DETECTOR",
            code="invalid_setting",
        )
    member = EnsembleMember(parts[-1])
    return Candidate(
        "+".join(parts), ((replace(member, encoder=parts[0]) if parts[1:] else member, 1.0),)
    )


def blend_candidates(candidates: list[Candidate]) -> Candidate:
    """Return the candidate whose score is the mean of the scores of `candidates`."""
    members = [
        (member, weight / len(candidates))
        for candidate in candidates
        for member, weight in candidate.members
    ]
    name = " & ".join(candidate.name for candidate in candidates)
    return Candidate(name, tuple(members), tuple(candidates))


class CandidateSet(NamedTuple):
    """The candidates that a modality evaluates unless `training.candidates` is set.

    Attributes:
        default_members: The members of the default candidate.
        required_alternatives: Candidates that are trained regardless of `training.budget`.
        alternatives: The other candidates, in the order in which the budget is allocated.
    """

    default_members: WeightedMembers
    required_alternatives: tuple[str, ...]
    alternatives: tuple[str, ...]
