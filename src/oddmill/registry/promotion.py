"""Changes the champion: automatic and manual promotion, approval and rollback."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from oddmill.errors import OddmillError, StateError
from oddmill.project.context import Project
from oddmill.registry.ledger.details import (
    ApprovalDetails,
    RollbackDetails,
    SuccessionDetails,
    VerdictAction,
    VerdictDetails,
)
from oddmill.registry.ledger.entries import Change, Entry, EntryKind, State, VerdictBody
from oddmill.registry.ledger.signing import compute_key_fingerprint
from oddmill.registry.rollback_review import hold_learned_batches, release_learned_batches
from oddmill.registry.versions import VersionRegistry

if TYPE_CHECKING:
    import pandas as pd

    from oddmill.registry.ledger.evidence import Evidence, Verdict


class _ChampionChangedError(Exception):
    """The champion changed while the evidence was being collected."""

    pass


class _Decision(NamedTuple):
    action: VerdictAction
    reason: str
    is_override: bool = False


class PromotionService:
    """Changes the champion of `segment`, by default that of the pooled detector."""

    def __init__(self, project: Project, segment: str = "") -> None:
        self.project = project
        self.versions = VersionRegistry(project).for_segment(segment)
        self.ledger = self.versions.ledger

    def needs_gate_verdict(self, number: int) -> bool:
        """Return whether version `number` lacks a verdict for the current champion and policy.

        The gate never promotes a former champion or a retired version.
        """
        state = self.ledger.get_state()
        entries = self.ledger.find_entries(subject=number)
        if any(e.body.state.champion == number or e.body.kind == "retire" for e in entries):
            return False
        policy = self.project.settings.gate.model_dump()
        verdicts = [e.body.details for e in entries if isinstance(e.body.details, VerdictDetails)]
        return not any(v.champion == state.champion and v.policy == policy for v in verdicts)

    def needs_rate_update(self) -> bool:
        """Return whether the champion's `false_alarm_rate` is outdated and not yet corrected."""
        state = self.ledger.get_state()
        if state.champion is None or state.pending_approval_seq is not None:
            return False
        rate = self.project.settings.false_alarm_rate
        champion = self.versions.get_version(state.champion)
        if champion.read_record("settings")["false_alarm_rate"] == rate:
            return False
        # A change that the gate or a user has already rejected is not repeated.
        later_registrations = (
            e
            for e in self.ledger.find_entries_after(champion.entry.seq)
            if e.body.kind == "register"
        )
        return not any(
            version.registration.detector == champion.registration.detector
            and not self.versions.is_retired(version.number)
            and version.read_record("settings")["false_alarm_rate"] == rate
            for version in map(self.versions.get_version_from_entry, later_registrations)
        )

    def run_gate(self, number: int, rows: pd.DataFrame | None = None) -> Entry:
        """Run the gate on version `number`, apply its verdict, and return the ledger entry.

        `rows` are the segment's training rows, if the caller has already sampled them.
        """

        def follow_verdict(verdict: Verdict) -> _Decision:
            rolled_back = self._find_rolled_back_copy(number)
            if verdict.action == "promote" and rolled_back:
                return _Decision(
                    "hold", f"it is the same scorer as version {rolled_back}, which was rolled back"
                )
            return _Decision(verdict.action, verdict.reason)

        return self._append_verdict(number, "verdict", follow_verdict, rows)

    def promote_version(
        self, number: int, reason: str, force: bool = False, seen: int | None = None
    ) -> Entry:
        """Promote version `number` manually, after running the gate on it.

        Args:
            number: The version. It may be one that the gate holds.
            reason: Recorded in the ledger.
            force: Overrides a `keep` or `reject` verdict.
            seen: If set, the expected current champion.

        Raises:
            StateError: The gate refuses the version, or the champion is not `seen`.
        """

        def require_promotion(verdict: Verdict) -> _Decision:
            _check_expected_champion(self.ledger.get_state(), seen)
            is_refused = verdict.action in ("keep", "reject")
            if is_refused and not force:
                raise StateError(
                    f"the gate refuses version {number}: {verdict.reason}. "
                    "--force overrides it, and is recorded as an override",
                    code="gate_refused",
                )
            return _Decision("promote", reason, is_override=is_refused)

        entry = self._append_verdict(number, "promote", require_promotion)
        self._release_held_batches(entry, number)
        return entry

    def approve_promotion(self, number: int, reason: str = "") -> Entry:
        """Approve the pending promotion of version `number`.

        Raises:
            StateError: None is pending, or the actor requested it or is not in `gate.approvers`.
        """
        self.versions.load_scorer(number)
        actor = self.ledger.actor
        approvers = self.project.settings.gate.approvers

        def make_change(state: State, seq: int) -> Change:
            request = (
                self.ledger.get_entry(state.pending_approval_seq).body
                if state.pending_approval_seq
                else None
            )
            if not isinstance(request, VerdictBody) or request.subject != str(number):
                raise StateError(
                    f"version {number} is not awaiting approval", code="no_pending_approval"
                )
            if actor.public_key == request.key or actor.name == request.actor:
                raise StateError(
                    f"{request.actor} requested this promotion, so someone else must approve it",
                    code="self_approval",
                )
            # The approver can edit the local settings, so the requester's policy applies too.
            fingerprint = compute_key_fingerprint(actor.public_key)
            approver_lists = (approvers, request.details.policy.get("approvers"))
            if any(keys and fingerprint not in keys for keys in approver_lists):
                raise StateError(
                    f"the key {fingerprint} of {actor.name} is not in gate.approvers",
                    code="unauthorized_approver",
                )
            details = ApprovalDetails(
                reason=reason,
                request=request.seq,
                champion=state.champion,
                follows=state.champion_entry_seq,
            )
            return Change(
                "approve", number, details, _promote_state(state, number, seq, is_manual=True)
            )

        entry = self.ledger.append_entry(make_change)
        self._release_held_batches(entry, number)
        return entry

    def roll_back_champion(self, reason: str, seen: int | None = None) -> Entry:
        """Restore the previous champion. Each call goes back one more.

        A segment without one falls back to the pooled detector. The batches that only the
        rolled-back version was trained on are held for review.

        Raises:
            StateError: There is no earlier champion, or `seen` is set and is not the champion.
            IntegrityError: A file of the version to restore is altered.
        """

        def make_change(state: State, seq: int) -> Change:
            _check_expected_champion(state, seen)
            target = self.find_rollback_target(state)
            if target is None and self.ledger.segment and state.champion:
                details = RollbackDetails(reason=reason, champion=state.champion, to_pooled=True)
                return Change("rollback", state.champion, details, State(latest=state.latest))
            if target is None or state.champion is None:
                raise StateError(
                    "there is no earlier champion to restore", code="no_earlier_champion"
                )
            number, follows = target
            self.versions.get_version(number).verify_scorer_files()
            details = RollbackDetails(reason=reason, champion=state.champion, follows=follows)
            return Change(
                "rollback", number, details, _promote_state(state, number, seq, is_manual=True)
            )

        entry = self.ledger.append_entry(make_change)
        # The gate enforces the same from the entry alone, so a failure here must not hide it.
        with suppress(OddmillError):
            hold_learned_batches(self.versions, entry)
        return entry

    def find_rollback_target(self, state: State) -> tuple[int, int | None] | None:
        """Return the version that a rollback would restore, or None.

        The second item is the sequence number of the entry that installed its predecessor.
        """
        entry_seq = (
            self.ledger.get_entry(state.champion_entry_seq).get_details(SuccessionDetails).follows
            if state.champion_entry_seq
            else None
        )
        while entry_seq:
            entry = self.ledger.get_entry(entry_seq)
            number = int(entry.body.subject)
            entry_seq = entry.get_details(SuccessionDetails).follows
            if number != state.champion and not self.versions.is_retired(number):
                return number, entry_seq
        return None

    def _append_verdict(
        self,
        number: int,
        kind: EntryKind,
        choose_action: Callable[[Verdict], _Decision],
        rows: pd.DataFrame | None = None,
    ) -> Entry:
        """Collect evidence without the lock, and retry if the champion changes meanwhile."""
        # These import pandas and SciPy, which a rollback does not need.
        from oddmill.registry.gate.collection import collect_evidence
        from oddmill.registry.gate.decision import compute_verdict

        policy = self.project.settings.gate
        while True:
            initial_state = self.ledger.get_state()
            if initial_state.champion == number:
                raise StateError(
                    f"version {number} is already the champion", code="already_champion"
                )
            evidence = collect_evidence(self.versions, number, initial_state, rows)
            verdict = compute_verdict(evidence, policy)

            def make_change(
                state: State,
                seq: int,
                evidence: Evidence = evidence,
                verdict: Verdict = verdict,
            ) -> Change:
                if state.champion != evidence.champion:
                    raise _ChampionChangedError
                self.versions.get_active_version(number)
                action, reason, is_override = choose_action(verdict)
                if action == "promote" and policy.require_approval:
                    action = "await approval"
                details = VerdictDetails(
                    action=action,
                    reason=reason,
                    override=is_override,
                    champion=state.champion,
                    follows=state.champion_entry_seq,
                    policy=policy.model_dump(),
                    verdict=verdict,
                    evidence=evidence,
                )
                # Accepting a batch approves the data that it adds, as a manual promotion does.
                is_manual = kind == "promote" or evidence.has_accepted_data
                return Change(
                    kind, number, details, _apply_action(action, state, number, seq, is_manual)
                )

            try:
                return self.ledger.append_entry(make_change)
            except _ChampionChangedError:
                continue

    def _release_held_batches(self, promotion: Entry, number: int) -> None:
        # A batch that stays held is safe, so a failure here must not hide the promotion.
        if promotion.body.state.champion == number:
            with suppress(OddmillError):
                release_learned_batches(self.versions, number)

    def _find_rolled_back_copy(self, number: int) -> int | None:
        """Return a rolled-back version with the same scorer digest, if any."""
        digest = self.versions.get_version(number).registration.scorer
        rolled_back = (
            entry.get_details(RollbackDetails).champion
            for entry in self.ledger.find_entries("rollback")
        )
        return next(
            (n for n in rolled_back if self.versions.get_version(n).registration.scorer == digest),
            None,
        )


def _check_expected_champion(state: State, expected: int | None) -> None:
    if expected is not None and state.champion != expected:
        raise StateError(
            f"the champion is now version {state.champion}, not version {expected}; review it"
            " first",
            code="champion_changed",
        )


def _promote_state(state: State, number: int, seq: int, is_manual: bool) -> State:
    baseline = number if is_manual or state.baseline_version is None else state.baseline_version
    return state.replace(
        champion=number,
        champion_entry_seq=seq,
        challenger=None,
        pending_approval_seq=None,
        baseline_version=baseline,
    )


def _apply_action(action: str, state: State, number: int, seq: int, is_manual: bool) -> State:
    if action == "promote":
        return _promote_state(state, number, seq, is_manual)
    if action in ("hold", "await approval"):
        return state.replace(
            challenger=number, pending_approval_seq=seq if action == "await approval" else None
        )
    return (
        state.replace(challenger=None, pending_approval_seq=None)
        if state.challenger == number
        else state
    )
