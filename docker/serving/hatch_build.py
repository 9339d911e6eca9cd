"""Build hook that takes the serving package's requirements from the main pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement


class ServingMetadataHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        """Set `requires-python`, and the main requirement of each name in `libraries`."""
        main_path = Path(self.root, "../../pyproject.toml")
        project = tomllib.loads(main_path.read_text(encoding="utf-8"))["project"]
        requirements = {Requirement(line).name: line for line in project["dependencies"]}
        metadata["requires-python"] = project["requires-python"]
        metadata["dependencies"] = [requirements[name] for name in self.config["libraries"]]
