"""Reloads the scorers when the ledger changes. Each is verified and warmed up before it serves."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from oddmill.errors import OddmillError, StateError
from oddmill.inference.router import ScorerRouter
from oddmill.inference.scorer import Scorer
from oddmill.polling import PeriodicThread
from oddmill.registry.ledger.entries import State
from oddmill.registry.versions import VersionRegistry, is_compatible_with_pooled

_POLL_INTERVAL_SECONDS = 0.1
_POLLS_BETWEEN_RETRIES = 20

logger = logging.getLogger("oddmill")


@dataclass(frozen=True)
class LoadedModels:
    """An immutable snapshot of the scorers in use.

    Attributes:
        router: The champions, or None until the pooled champion is loaded.
        shadow_scorers: The challengers, by the version number of their champion.
        mlflow_version: The version of MLflow that registered the pooled champion.
        error_message: Why the scorers differ from the versions in the ledger, if they do.
    """

    router: ScorerRouter | None = None
    shadow_scorers: dict[int | None, Scorer] = field(default_factory=dict)
    mlflow_version: str = ""
    error_message: str | None = None

    @property
    def champion(self) -> Scorer | None:
        return self.router.pooled_scorer if self.router else None


class ModelLoader:
    """Polls the ledger, and loads its champions and, if enabled, its challengers.

    `loaded_models` is replaced atomically, so a request that reads it once uses one version.
    """

    def __init__(self, versions: VersionRegistry, is_shadow_enabled: bool) -> None:
        self._versions = versions
        self._is_shadow_enabled = is_shadow_enabled
        self.loaded_models = LoadedModels()
        self._champions: dict[str, Scorer] = {}
        self._poll_count = 0
        self._change_token = self._read_change_token()
        self._reload_models()
        self._thread = PeriodicThread("model-loader", _POLL_INTERVAL_SECONDS, self._poll_ledger)

    def stop(self) -> None:
        self._thread.stop()

    def _read_change_token(self) -> object:
        try:
            return self._versions.ledger.database.get_change_token()
        except OddmillError, OSError:
            return "unreachable"

    def _poll_ledger(self) -> None:
        self._poll_count += 1
        change_token = self._read_change_token()
        is_retry_due = (
            self.loaded_models.error_message and self._poll_count % _POLLS_BETWEEN_RETRIES == 0
        )
        if change_token != self._change_token or is_retry_due:
            self._change_token = change_token
            self._reload_models()

    def _reload_models(self) -> None:
        previous_message = self.loaded_models.error_message
        try:
            states = self._versions.ledger.get_states()
            if states[""].champion is None:
                raise StateError("there is no champion yet", code="no_champion")
        except Exception as error:
            errors = [self._format_load_error("the ledger", error, "")]
        else:
            errors = self._load_champions(states)
            errors += self._load_challengers(states if self._is_shadow_enabled else {})
        message = errors[0] if errors else None
        if len(errors) > 1:
            message = f"{message}; and {len(errors) - 1} more"
        self.loaded_models = replace(self.loaded_models, error_message=message)
        if message and message != previous_message:
            logger.warning(message[0].upper() + message[1:])

    def _load_champions(self, states: dict[str, State]) -> list[str]:
        """Return the error messages. A segment whose champion fails keeps its current scorer."""
        errors: list[str] = []
        mlflow_version = self.loaded_models.mlflow_version
        for segment, state in states.items():
            current_scorer = self._champions.get(segment)
            if state.champion is None:
                self._champions.pop(segment, None)
            elif current_scorer is None or current_scorer.version != state.champion:
                try:
                    version = self._versions.for_segment(segment).get_version(state.champion)
                    if not segment:
                        mlflow_version = version.read_record("environment")["packages"]["mlflow"]
                    self._champions[segment] = self._load_warm_scorer(segment, state.champion)
                    suffix = f" for {segment}" if segment else ""
                    logger.info(f"Serving version {state.champion}{suffix}.")
                except Exception as error:
                    subject = f"version {state.champion}"
                    errors.append(self._format_load_error(subject, error, segment))
        if pooled_scorer := self._champions.get(""):
            segment_scorers = {
                segment: scorer
                for segment, scorer in self._champions.items()
                if segment and is_compatible_with_pooled(scorer, pooled_scorer)
            }
            router = ScorerRouter(pooled_scorer, segment_scorers, pooled_scorer.manifest.table.per)
            self.loaded_models = replace(
                self.loaded_models, router=router, mlflow_version=mlflow_version
            )
        return errors

    def _load_challengers(self, states: dict[str, State]) -> list[str]:
        """Return the error messages. Challengers that are already loaded are reused."""
        errors: list[str] = []
        loaded = {scorer.version: scorer for scorer in self.loaded_models.shadow_scorers.values()}
        shadow_scorers: dict[int | None, Scorer] = {}
        for segment, state in states.items():
            if state.champion and (challenger := state.challenger):
                try:
                    scorer = loaded.get(challenger) or self._load_warm_scorer(segment, challenger)
                    shadow_scorers[state.champion] = scorer
                except Exception as error:
                    subject = f"the challenger, version {challenger},"
                    errors.append(self._format_load_error(subject, error, segment))
        self.loaded_models = replace(self.loaded_models, shadow_scorers=shadow_scorers)
        return errors

    def _format_load_error(self, subject: str, error: Exception, segment: str) -> str:
        scorer = self._champions.get(segment) or self._champions.get("")
        fallback = f"version {scorer.version} keeps serving" if scorer else "no version is serving"
        return f"{subject} cannot be loaded: {error}; {fallback}"

    def _load_warm_scorer(self, segment: str, version_number: int) -> Scorer:
        scorer = self._versions.for_segment(segment).load_scorer(version_number)
        if not np.isfinite(scorer.score_batch(scorer.make_example_batch())).all():
            raise StateError(
                "its score for the warm-up row is not finite", code="non_finite_scores"
            )
        return scorer
