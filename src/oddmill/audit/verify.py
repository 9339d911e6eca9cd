"""Verifies a project: recomputes every digest in the ledger, and reports each mismatch."""

from collections.abc import Collection
from pathlib import Path

from oddmill.audit.ledger_verification import verify_ledger
from oddmill.audit.verification_report import VerificationReport
from oddmill.dataset.snapshot import StoredFile, read_partition_index
from oddmill.errors import IntegrityError, ServiceError, StateError
from oddmill.progress import track_progress
from oddmill.project.context import Project
from oddmill.project.factories import open_mlflow_store
from oddmill.registry import data_versions
from oddmill.registry.aliases import find_alias_mismatches, is_alias_sync_pending
from oddmill.registry.sync import pull_state
from oddmill.registry.versions import Version, VersionRegistry

# By SHA-256: a data file, and the numbers of the versions that were trained on it.
type _FileUsage = dict[str, tuple[StoredFile, list[int]]]


def verify_project(
    project: Project, head: str | None = None, trusted: Collection[str] = ()
) -> VerificationReport:
    """Verify the ledger, the active versions, the data and MLflow. No private key is needed.

    Args:
        project: The project to verify.
        head: An entry digest that the ledger must contain.
        trusted: If not empty, the only public keys that may have signed entries.

    Raises:
        ServiceError: A shared service is unavailable.
    """
    versions = VersionRegistry(project)
    report = VerificationReport()
    try:
        pull_state(project)
    except IntegrityError as error:
        report.add_error(error)
    try:
        entries = verify_ledger(versions.ledger, report, head, trusted)
    except ServiceError:
        raise
    except StateError as error:
        return VerificationReport(problems=[str(error)], problem_codes=[error.code])
    report.remove_duplicates()
    is_ledger_intact = not report.problems
    retired = {int(entry.body.subject) for entry in entries if entry.body.kind == "retire"}
    registered = [
        versions.get_version_from_entry(entry) for entry in entries if entry.body.kind == "register"
    ]
    active_versions = [version for version in registered if version.number not in retired]
    if retired:
        report.notes.append(
            f"Retired, and so not checked: version {', '.join(map(str, sorted(retired)))}."
        )

    labels = [entry.body.details.partition for entry in entries if entry.body.kind == "label"]
    data_files: _FileUsage = {
        file.sha256: (file, []) for partition in labels for file in partition.stored_files
    }
    for version in active_versions:
        for file in _check_version_files(version, report):
            data_files.setdefault(file.sha256, (file, []))[1].append(version.number)
    _check_data_files(project, data_files, report)

    try:
        _check_mlflow(project, active_versions, report)
        if is_ledger_intact:
            for message in find_alias_mismatches(versions):
                report.add_problem("alias_mismatch", message)
    except ServiceError:
        raise
    except StateError as error:
        report.add_error(error)
    if is_alias_sync_pending(versions):
        report.notes.append(
            "A change was interrupted before MLflow's aliases were updated; the next run updates"
            " them."
        )
    return report


def _check_data_files(project: Project, usage: _FileUsage, report: VerificationReport) -> None:
    """Check every copy of the files in `usage` and of those in the partition index."""
    try:
        partitions = read_partition_index(project.paths.batches)
        usage = {f.sha256: (f, []) for p in partitions for f in p.stored_files} | usage
    except IntegrityError as error:
        report.add_error(error)
    digests = {data_versions.get_remote_key(file): file.sha256 for file, _ in usage.values()}
    remote_errors = _find_remote_errors(project, digests)
    for file, numbers in track_progress(list(usage.values()), "file"):
        suffix = f" (used by version {', '.join(map(str, numbers))})" if numbers else ""
        errors = data_versions.find_integrity_errors(project, file)
        if remote_error := remote_errors.get(data_versions.get_remote_key(file)):
            errors.append(remote_error)
        for file_error in errors:
            report.add_problem(file_error.code, f"{file_error}{suffix}")
        report.files += 1


def _check_version_files(version: Version, report: VerificationReport) -> list[StoredFile]:
    """Check the files of `version`, and return its data files if their record is intact."""
    registration = version.registration
    storage = version.project.storage

    def add_problem(code: str, message: str) -> None:
        report.add_problem(code, f"version {version.number}: {message}")

    if not (storage or version.directory.is_dir()):
        add_problem("missing_directory", f"its directory {version.directory} was removed")
        return []
    report.files += len(registration.files)
    digests = {f"{registration.path}/{name}": sha for name, sha in registration.files.items()}
    for remote_error in _find_remote_errors(version.project, digests).values():
        add_problem(remote_error.code, str(remote_error))
    if storage:
        for key in sorted(storage.list_keys(registration.path) - digests.keys()):
            if not _is_created_on_load(Path(key)):
                add_problem("unexpected_file", f"{storage.url}/{key} was added")
    for file in registration.files:
        try:
            if not storage or (version.directory / file).exists():
                version.read_file(file)
        except IntegrityError as error:
            add_problem(error.code, str(error))
    for path in sorted(version.directory.rglob("*")):
        relative_path = path.relative_to(version.directory)
        is_registered = relative_path.as_posix() in registration.files
        if path.is_file() and not is_registered and not _is_created_on_load(relative_path):
            add_problem("unexpected_file", f"{path} was added")
    try:
        return version.read_admitted_data().stored_files
    except IntegrityError:
        return []


def _find_remote_errors(project: Project, digests: dict[str, str]) -> dict[str, IntegrityError]:
    return project.storage.find_integrity_errors(digests) if project.storage else {}


def _is_created_on_load(path: Path) -> bool:
    return path.name == "registered_model_meta" or path.parent.name == "__pycache__"


def _check_mlflow(
    project: Project, active_versions: list[Version], report: VerificationReport
) -> None:
    store = open_mlflow_store(project)
    run_ids = (
        store.find_active_runs(
            active_versions[0].registration.name,
            {v.registration.mlflow_run for v in active_versions},
        )
        if active_versions
        else set()
    )
    sources = {
        name: store.get_version_sources(name)
        for name in {version.registration.name for version in active_versions}
    }
    for version in active_versions:
        registration = version.registration
        source = sources[version.registration.name].get(version.number)
        if registration.mlflow_run not in run_ids:
            report.add_problem(
                "missing_mlflow_run",
                f"version {version.number}: its MLflow run {registration.mlflow_run} was deleted",
            )
        if source is None:
            report.add_problem(
                "missing_mlflow_version",
                f"version {version.number} was deleted from MLflow's registry",
            )
        elif f"mlflow/artifacts{source}" != registration.path:
            report.add_problem(
                "altered_mlflow_source",
                f"version {version.number}: MLflow's registry now loads it from {source}",
            )
    if (
        not active_versions
        and not report.entries
        and any(project.paths.mlflow.glob("artifacts/*/artifacts/model-*"))
    ):
        report.add_problem(
            "missing_ledger",
            "the ledger is empty, yet MLflow holds registered models: it was removed",
        )
