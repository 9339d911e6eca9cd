"""Retires versions, manually or by the retention policy."""

from oddmill.errors import StateError
from oddmill.registry.ledger.details import ReasonDetails
from oddmill.registry.ledger.entries import Change, Entry, State
from oddmill.registry.promotion import PromotionService
from oddmill.registry.versions import VersionRegistry


def retire_version(versions: VersionRegistry, number: int, reason: str) -> Entry:
    """Retire version `number`. Its files remain until `gc`, and its ledger entries permanently.

    Raises:
        StateError: The version is the champion, unknown or already retired.
    """
    versions = versions.for_version(number)

    def make_change(state: State, seq: int) -> Change:
        versions.get_active_version(number)
        if number == state.champion:
            raise StateError(
                f"version {number} is the champion; replace it before retiring it",
                code="version_in_use",
            )
        new_state = (
            state.replace(challenger=None, pending_approval_seq=None)
            if number == state.challenger
            else state
        )
        return Change("retire", number, ReasonDetails(reason=reason), new_state)

    return versions.ledger.append_entry(make_change)


def find_expired_versions(versions: VersionRegistry) -> list[int]:
    """Return the versions beyond each segment's newest `retention.keep_versions`.

    The champion, the challenger, the rollback target and the gate's baseline are exempt.
    """
    keep_count = versions.project.settings.retention.keep_versions
    states = versions.ledger.get_states() if keep_count else {}
    return [
        number
        for segment, state in states.items()
        for number in _find_expired_in_segment(versions.for_segment(segment), state, keep_count)
    ]


def _find_expired_in_segment(
    versions: VersionRegistry, state: State, keep_count: int | None
) -> list[int]:
    fallback = PromotionService(versions.project, versions.ledger.segment).find_rollback_target(
        state
    )
    protected = {
        state.champion,
        state.challenger,
        state.baseline_version,
        fallback[0] if fallback else None,
    }
    return [
        number for number in versions.list_active_numbers()[keep_count:] if number not in protected
    ]
