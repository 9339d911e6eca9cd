"""Promote: run the gate on the registered versions, record its verdicts, and sync aliases."""

import logging

from oddmill.inference.blob import evict_unused_entries
from oddmill.pipeline.pending import find_outdated_rates, find_undecided_versions
from oddmill.pipeline.tasks import TrackedTasks
from oddmill.progress import track_progress
from oddmill.project.context import Project
from oddmill.registry.aliases import sync_aliases
from oddmill.registry.batches import read_admitted_data
from oddmill.registry.ledger.details import VerdictDetails
from oddmill.registry.ledger.entries import Entry
from oddmill.registry.ledger.formatting import describe_next_steps, format_entry
from oddmill.registry.promotion import PromotionService
from oddmill.registry.retention import find_expired_versions, retire_version
from oddmill.registry.versions import VersionRegistry

logger = logging.getLogger("oddmill")

_MAX_LOGGED_ENTRIES = 5


def promote(project: Project, tasks: TrackedTasks, training_start: float | None) -> None:
    """Gate the undecided versions, apply a changed false alarm rate, and retire old versions.

    If `training_start` is set, cache entries that were not used since that time are evicted.
    """
    versions = VersionRegistry(project)
    with sync_aliases(versions):
        _gate_undecided_versions(versions, tasks)
        if segments := find_outdated_rates(project):
            _update_false_alarm_rates(versions, tasks, segments)
            # A pending challenger must now be compared with the new champion.
            _gate_undecided_versions(versions, tasks)
    if training_start:
        evict_unused_entries(project.paths.cache, training_start)
    entries = [
        retire_version(versions, version, "older than retention.keep_versions allows")
        for version in find_expired_versions(versions)
    ]
    _log_entries(entries)


def _gate_undecided_versions(versions: VersionRegistry, tasks: TrackedTasks) -> None:
    project = versions.project
    undecided = find_undecided_versions(project)
    if number := undecided.pop("", None):
        entry = PromotionService(project).run_gate(number)
        lines = [f"promote: {format_entry(entry.body)}", *describe_next_steps(entry.body)]
        logger.info("\n  ".join(filter(None, lines)))
        verdict = entry.get_details(VerdictDetails)
        tasks.tracker.log_batch(tags={"verdict": verdict.action, "verdict.reason": verdict.reason})
    else:
        champion = versions.ledger.get_state().champion
        suffix = f"; version {champion} is champion" if champion else ""
        logger.info(f"promote: nothing new to decide{suffix}")
    if undecided:
        _gate_segment_versions(project, undecided)


def _update_false_alarm_rates(
    versions: VersionRegistry, tasks: TrackedTasks, segments: list[str]
) -> None:
    """Apply the configured rate to the champions of `segments`, which no newer model replaced."""
    from oddmill.pipeline.stages.register import ModelRegistrar

    project = versions.project
    registrar = ModelRegistrar(project, tasks)
    entries = []
    for segment in track_progress(segments, "version"):
        champion = versions.for_segment(segment).get_active_version()
        number = registrar.register_with_current_rate(champion)
        entries.append(PromotionService(project, segment).run_gate(number))
    logger.info(f"promote: false_alarm_rate is now {project.settings.false_alarm_rate:g}")
    _log_entries(entries)


def _gate_segment_versions(project: Project, undecided: dict[str, int]) -> None:
    from oddmill.training.sampling import count_rows_by_segment, load_training_rows_by_segment

    store = project.partition_store
    settings = project.settings
    dataset = read_admitted_data(project)
    row_counts = {
        segment: row_count
        for segment, row_count in count_rows_by_segment(store, dataset, settings).items()
        if segment in undecided
    }
    samples = load_training_rows_by_segment(store, dataset, settings, row_counts)
    unpromoted_entries = []
    for _, (segment, rows) in zip(track_progress(row_counts, "verdict"), samples, strict=True):
        entry = PromotionService(project, segment).run_gate(undecided[segment], rows)
        if entry.get_details(VerdictDetails).action != "promote":
            unpromoted_entries.append(entry)
    promoted_count = len(row_counts) - len(unpromoted_entries)
    logger.info(
        f"  per {settings.data_schema.per}: {promoted_count:,} of {len(row_counts):,} new versions"
        " are promoted"
    )
    _log_entries(unpromoted_entries)


def _log_entries(entries: list[Entry]) -> None:
    for entry in entries[:_MAX_LOGGED_ENTRIES]:
        logger.info(f"  {format_entry(entry.body)}")
    if len(entries) > _MAX_LOGGED_ENTRIES:
        logger.info(f"  `oddmill history` has {len(entries) - _MAX_LOGGED_ENTRIES:,} more.")
