"""The audit commands: lineage, verify, reproduce, export and key."""

import re
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from oddmill.audit.lineage_tree import build_lineage_tree, format_lineage_tree
from oddmill.cli.output import (
    EXISTING_FILE_PATH,
    FILE_PATH,
    echo,
    json_option,
    open_current_project,
    print_result,
    segment_option,
)
from oddmill.errors import SettingsError

if TYPE_CHECKING:
    from oddmill.audit.verification_report import VerificationReport

_PUBLIC_KEY_PATTERN = re.compile(r"(?<![\w+/])[A-Za-z0-9+/]{43}=")


def _parse_time(
    context: click.Context, option: click.Parameter, text: str | None
) -> datetime | None:
    from oddmill.audit.status import parse_datetime

    try:
        return parse_datetime(text) if text else None
    except SettingsError as error:
        raise click.BadParameter(str(error)) from None


@click.command("lineage")
@click.argument("version", type=click.IntRange(min=1), required=False)
@click.option(
    "--at",
    "at_time",
    metavar="TIME",
    callback=_parse_time,
    help="Trace the champion at this time, such as '2025-03-04 14:30'. It is local time unless it"
    " has a zone. A date alone means the end of that day.",
)
@click.option(
    "--prediction", "prediction_id", metavar="ID", help="Trace this prediction and its version."
)
@segment_option("Trace this site's champion, now or at the time of --at.")
@json_option
def show_lineage(
    version: int | None,
    at_time: datetime | None,
    prediction_id: str | None,
    segment: str | None,
    as_json: bool,
) -> None:
    """Trace VERSION, or the champion, to its decision, evaluation, settings, code and data.

    VERSION, --at and --prediction are mutually exclusive.
    """
    from oddmill.audit.lineage import get_lineage_at, get_version_lineage
    from oddmill.registry.versions import VersionRegistry

    if sum(map(bool, (version, at_time, prediction_id))) > 1:
        raise click.UsageError("VERSION, --at and --prediction are mutually exclusive")
    versions = VersionRegistry(open_current_project()).resolve_segment(segment)
    if segment and not (at_time or versions.ledger.get_state().champion):
        versions = versions.for_segment("")
    if prediction_id:
        from oddmill.audit.prediction import get_prediction_lineage

        lineage = get_prediction_lineage(versions, prediction_id)
    elif at_time:
        lineage = get_lineage_at(versions, at_time)
    else:
        lineage = get_version_lineage(versions, version)
    print_result(lineage, as_json, lambda: format_lineage_tree(build_lineage_tree(lineage)))


def _parse_public_keys(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[str]:
    public_keys: list[str] = []
    for value in values:
        text = Path(value).read_text(errors="replace") if Path(value).is_file() else value
        matches = _PUBLIC_KEY_PATTERN.findall(text)
        if not matches:
            raise click.BadParameter(
                f"{value!r} is neither a public key, as `oddmill key` prints it, nor a file of keys"
            )
        public_keys += matches
    return public_keys


def _parse_digest(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise click.BadParameter("it must be 64 hexadecimal digits, as `oddmill status` prints it")
    return text and text.lower()


@click.command("verify")
@click.argument("bundle", type=EXISTING_FILE_PATH, required=False)
@click.option(
    "--head",
    metavar="DIGEST",
    callback=_parse_digest,
    help="An earlier ledger head, which must still be in the ledger. Not with BUNDLE.",
)
@click.option(
    "--key",
    "trusted_keys",
    metavar="KEY",
    multiple=True,
    callback=_parse_public_keys,
    help="A trusted public key, or a file of such keys. May be repeated.",
)
@json_option
def verify_integrity(
    bundle: Path | None, head: str | None, trusted_keys: list[str], as_json: bool
) -> None:
    """Verify every digest and signature of the project, or of an exported BUNDLE.

    The exit status is 1 if verification fails.
    """
    from oddmill.audit.bundle import verify_bundle
    from oddmill.audit.verify import verify_project

    if bundle and head:
        raise click.UsageError("--head applies to a project, not to a bundle")
    if bundle:
        report = verify_bundle(bundle, trusted_keys)
    else:
        report = verify_project(open_current_project(), head, trusted_keys)
    result = {"ok": not report.problems} | asdict(report)
    print_result(result, as_json, lambda: _format_verification(report))
    if report.problems:
        raise SystemExit(1)


def _format_verification(report: VerificationReport) -> str:
    from oddmill.registry.ledger.signing import compute_key_fingerprint

    if report.problems:
        lines = ["Verification FAILED:", *(f"  - {problem}" for problem in report.problems)]
        return "\n".join(lines + report.notes)
    lines = [
        f"Verified {report.entries:,} ledger entries and {report.files:,} files: nothing was"
        " altered."
    ]
    if report.head:
        signers = ", ".join(
            f"{actor} ({compute_key_fingerprint(key)})" for key, actor in report.signers.items()
        )
        lines += [f"Signers: {signers}", f"Head: {report.head}"]
    return "\n".join(lines + report.notes)


@click.command("reproduce")
@click.argument("version", type=click.IntRange(min=1))
@json_option
def reproduce_training(version: int, as_json: bool) -> None:
    """Retrain VERSION from its stored data and settings, and compare the scores.

    The exit status is 1 if the version is not reproduced.
    """
    from oddmill.audit.reproduce import reproduce_version
    from oddmill.registry.versions import VersionRegistry

    versions = VersionRegistry(open_current_project())
    echo(f"Retraining version {versions.get_active_version(version).number}...", err=True)
    report = reproduce_version(versions, version)
    print_result(report, as_json, lambda: _format_reproduction(report))
    if not report["reproduced"]:
        raise SystemExit(1)


def _format_reproduction(report: dict[str, Any]) -> str:
    outcome = "is NOT reproduced"
    if report["reproduced"]:
        outcome = "is reproduced, byte for byte" if report["identical"] else "is reproduced"
    lines = [
        f"Version {report['version']} {outcome}. On its {report['rows']:,} rows,"
        f" {report['flags_that_differ']} flags differ, and scores by at most"
        f" {report['largest_score_difference']:.2g}."
    ]
    if len(set(report["candidate"].values())) > 1:
        lines.append(
            "The selected candidate was {then}, and is {now}.".format(**report["candidate"])
        )
    if scene_files := report.get("scene_files_that_differ"):
        lines.append(f"The scene models differ in {', '.join(scene_files)}.")
    if differences := report["differences"]:
        lines += ["Changed since:", *(f"  {difference}" for difference in differences)]
    else:
        lines.append("Code and packages are the same.")
    return "\n".join(lines)


@click.command("export")
@click.argument("version", type=click.IntRange(min=1))
@click.option("-o", "--output", required=True, type=FILE_PATH, help="The zip file to write.")
@click.option(
    "--with-rows",
    is_flag=True,
    help="Include the training data and the scorer, which contains some of that data.",
)
def export_version(version: int, output: Path, with_rows: bool) -> None:
    """Write a signed audit bundle for VERSION."""
    from oddmill.audit.bundle import export_bundle
    from oddmill.registry.versions import VersionRegistry

    versions = VersionRegistry(open_current_project())
    export_bundle(versions, version, output, with_rows)
    echo(
        f"Wrote {output}. Verify it on any machine with:\n"
        f"  oddmill verify {output.name} --key {versions.ledger.actor.public_key}"
    )


@click.command("key")
@json_option
def show_public_key(as_json: bool) -> None:
    """Print your public key and its fingerprint. A key pair is generated if you have none."""
    from oddmill.registry.ledger.signing import Actor, compute_key_fingerprint

    actor = Actor.from_environment()
    result = {
        "public_key": actor.public_key,
        "fingerprint": compute_key_fingerprint(actor.public_key),
        "actor": actor.name,
    }
    print_result(result, as_json, lambda: " ".join(result.values()))


COMMANDS = [show_lineage, verify_integrity, reproduce_training, export_version, show_public_key]
