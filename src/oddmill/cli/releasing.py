"""The commands that show and change which version is in production."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from oddmill.audit.lineage_tree import format_display_time
from oddmill.cli.output import (
    echo,
    json_option,
    lock_project,
    open_current_project,
    print_result,
    reason_option,
    segment_option,
)

if TYPE_CHECKING:
    from oddmill.registry.ledger.entries import Entry
    from oddmill.registry.promotion import PromotionService

_HEADING_WIDTH = 13
_version_argument = click.argument("version", type=click.IntRange(min=1))


@click.command("status")
@segment_option("Show the status of this site's own detector.")
@json_option
def show_status(segment: str | None, as_json: bool) -> None:
    """Show the champion, the challenger and any pending decisions."""
    from oddmill.audit.status import get_project_status

    status = get_project_status(open_current_project(), segment)
    print_result(status, as_json, lambda: _format_status(status))


def _format_status(status: dict[str, Any]) -> str:
    from oddmill.registry.ledger.formatting import PATTERN_HINT, format_pattern

    lines: list[str] = []

    def add_line(heading: str, text: str) -> None:
        lines.append(f"{heading:<{_HEADING_WIDTH}}{text}")

    champion = status["champion"]
    if not champion:
        fallback = "the pooled one" if status.get("site") else "none yet; `oddmill run` trains one"
        add_line("Champion:", fallback)
    for role in ("champion", "challenger"):
        if version := status[role]:
            add_line(
                f"{role.title()}:",
                f"version {version['version']} ({version['candidate']}),"
                f" since {format_display_time(version['since'])}, by {version['actor']}",
            )
            add_line("", version["summary"])
    if champion and (rate := champion["false_alarm_rate"]):
        rate_text = f"{100 * rate:.3g}% of normal data"
        if rate != (configured_rate := status["configured_false_alarm_rate"]):
            rate_text += f", where oddmill.yaml specifies {100 * configured_rate:.3g}%"
        add_line("Alarm rate:", rate_text)
        for pattern in champion["patterns"]:
            add_line("Pattern:", format_pattern(pattern))
        if champion["patterns"]:
            add_line("", PATTERN_HINT)
    if segments := status.get("sites"):
        champion_count = sum(bool(segment["champion"]) for segment in segments.values())
        add_line(
            "Sites:", f"{champion_count:,} with a champion of their own; --per VALUE shows one"
        )
        for name, segment in segments.items():
            if segment["challenger"]:
                state = "awaits approval" if segment["awaits_approval"] else "is held as challenger"
                add_line("", f"{name}: version {segment['challenger']} {state}")
    for batch in status["batches_kept_out"]:
        reasons = "; ".join(batch["reasons"])
        add_line(
            "Kept out:", f"batch {batch['id']} ({batch['origin']}) is {batch['status']}: {reasons}"
        )
    for warning in status["warnings"]:
        add_line("Warning:", warning)
    if status["head"]:
        add_line("Ledger:", f"{status['entries']:,} entries, head {status['head']}")
        add_line("MLflow:", status["tracking_uri"])
    return "\n".join(lines)


@click.command("history")
@click.option(
    "-n",
    "--limit",
    metavar="N",
    default=20,
    show_default=True,
    type=click.IntRange(min=0),
    help="The maximum number of entries, or 0 for all.",
)
@segment_option("Show only the entries of this site's own detector.")
@json_option
def show_history(limit: int, segment: str | None, as_json: bool) -> None:
    """Show the latest entries of the ledger."""
    from oddmill.audit.status import get_history

    entries = get_history(open_current_project(), limit or None, segment)
    lines = [
        f"{entry['seq']:>4}  {format_display_time(entry['at'])}  {entry['actor']}"
        f"  {entry['summary']}"
        for entry in entries
    ]
    print_result(entries, as_json, lambda: "\n".join(lines) or "The ledger is empty.")


def _apply_decision(
    decide: Callable[[PromotionService], Entry],
    as_json: bool,
    version: int | None = None,
    segment: str | None = None,
) -> None:
    """Call `decide` for the segment, print its ledger entry, and update MLflow's aliases."""
    from oddmill.audit.status import summarize_entry
    from oddmill.registry.aliases import sync_aliases
    from oddmill.registry.ledger.formatting import describe_next_step
    from oddmill.registry.promotion import PromotionService
    from oddmill.registry.versions import VersionRegistry

    versions = VersionRegistry(open_current_project()).resolve_segment(segment).for_version(version)
    promotions = PromotionService(versions.project, versions.ledger.segment)
    with sync_aliases(promotions.versions):
        entry = decide(promotions)
        result = summarize_entry(entry)
        lines = [result["summary"], describe_next_step(entry.body)]
        print_result(result, as_json, lambda: "\n".join(filter(None, lines)))


@click.command("promote")
@_version_argument
@reason_option()
@click.option(
    "--force",
    is_flag=True,
    help="Promote even if the gate refuses. The ledger records the override.",
)
@json_option
def promote_version(version: int, reason: str, force: bool, as_json: bool) -> None:
    """Run the gate on VERSION, and make it the champion unless the gate refuses."""
    _apply_decision(
        lambda promotions: promotions.promote_version(version, reason, force), as_json, version
    )


@click.command("approve")
@_version_argument
@reason_option(required=False)
@json_option
def approve_promotion(version: int, reason: str, as_json: bool) -> None:
    """Approve the promotion of VERSION, which another person must have requested."""
    _apply_decision(
        lambda promotions: promotions.approve_promotion(version, reason), as_json, version
    )


@click.command("rollback")
@reason_option()
@segment_option("Roll back this site's own detector.  [default: the pooled detector]")
@json_option
def roll_back_champion(reason: str, segment: str | None, as_json: bool) -> None:
    """Restore the previous champion. Each further call restores the one before."""
    _apply_decision(
        lambda promotions: promotions.roll_back_champion(reason), as_json, segment=segment
    )


@click.command("retire")
@_version_argument
@reason_option(required=False)
@json_option
def retire_version(version: int, reason: str, as_json: bool) -> None:
    """Permanently bar VERSION from serving, so that `gc` can delete its files and data."""
    from oddmill.registry import retention

    _apply_decision(
        lambda promotions: retention.retire_version(promotions.versions, version, reason),
        as_json,
        version,
    )


@click.command("gc")
@click.option("--yes", "is_confirmed", is_flag=True, help="Delete without asking for confirmation.")
@json_option
def collect_garbage(is_confirmed: bool, as_json: bool) -> None:
    """List the files that are no longer referenced, and delete them after confirmation.

    Without --yes or a terminal, nothing is deleted.
    """
    from oddmill.registry.garbage_collection import delete_garbage, find_garbage
    from oddmill.registry.versions import VersionRegistry

    versions = VersionRegistry(open_current_project())
    with lock_project(versions.project):
        garbage = find_garbage(versions)
        for item in garbage:
            echo(f"{item.size_bytes / 1e6:9.2f} MB  {item.description}", err=as_json)
        should_delete = bool(garbage) and (
            is_confirmed or (sys.stdin.isatty() and click.confirm("Delete these?", err=True))
        )
        if should_delete:
            delete_garbage(versions, garbage)
    if should_delete:
        text = "Deleted."
    elif garbage:
        text = "Nothing was deleted; --yes deletes these."
    else:
        text = "There is nothing to delete."
    plan = [{"what": item.description, "bytes": item.size_bytes} for item in garbage]
    print_result({"plan": plan, "deleted": should_delete}, as_json, lambda: text)


COMMANDS = [
    show_status,
    show_history,
    promote_version,
    approve_promotion,
    roll_back_champion,
    retire_version,
    collect_garbage,
]
