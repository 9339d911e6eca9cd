"""Transfers a project's settings and contract to a work pool's worker through shared storage.

Prefect's flow parameters are unsuitable: their size is limited, and they lose the column order.
"""

import json
import logging
import os
from pathlib import Path

import platformdirs

from oddmill.dataset.source import is_database
from oddmill.errors import IntegrityError
from oddmill.integrations.storage import Storage
from oddmill.io.files import encode_json, hash_bytes, write_json
from oddmill.project.context import Project
from oddmill.settings import validate_settings
from oddmill.settings.services import ServiceSettings
from oddmill.validation.contract import build_suite, read_contract

logger = logging.getLogger("oddmill")


def upload_config_bundle(project: Project) -> str:
    """Upload the bundle, and return its key in `services.storage`, which ends with its SHA-256."""
    assert project.storage
    settings = project.settings.model_dump(mode="json")
    # The worker has a different project directory, so paths must be absolute.
    if not is_database(source := settings["data"]["source"]):
        settings["data"]["source"] = str(project.root / Path(source).expanduser())
    if (backbone := project.root / settings["images"]["backbone"]).is_dir():
        settings["images"]["backbone"] = str(backbone)
    content = encode_json([settings, build_suite(read_contract(project.paths.contract_file))])
    key = f"settings/{hash_bytes(content)}"
    project.storage.write_bytes(key, content)
    return f"{project.settings.name}/{key}"


def download_config_bundle(storage_url: str, key: str) -> Project:
    """Write the bundle `key` to this worker's directory for the project, and return the project.

    Raises:
        IntegrityError: The bundle is missing, or does not match the digest in `key`.
    """
    services = ServiceSettings.model_construct(storage=storage_url)
    storage = Storage(services.resolve_address("storage"))
    content = storage.read_bytes(key) or b""
    if not key.endswith(f"/{hash_bytes(content)}"):
        raise IntegrityError(
            f"{storage.url}/{key} was altered or removed; submit the run again", code="altered_file"
        )
    settings, contract = json.loads(content)
    projects_directory = (
        os.environ.get("ODDMILL_PROJECTS") or platformdirs.user_data_path("oddmill") / "projects"
    )
    project = Project(Path(projects_directory, validate_settings(settings).name))
    project.root.mkdir(parents=True, exist_ok=True)
    with project.without_services().acquire_lock("run", logger.info):
        # JSON is valid YAML.
        write_json(project.paths.settings_file, settings)
        write_json(project.paths.contract_file, contract)
    return project
