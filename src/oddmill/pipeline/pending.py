"""The pending work of the promote stage."""

from oddmill.io.files import read_json
from oddmill.project.context import Project
from oddmill.project.paths import REGISTERED_FILE
from oddmill.registry.ledger.store import Ledger
from oddmill.registry.promotion import PromotionService


def find_undecided_versions(project: Project) -> dict[str, int]:
    """Return the registered versions that await the gate, by segment, the pooled one first."""
    registered = read_json(project.root / REGISTERED_FILE)
    numbers = {"": registered["version"]} | registered.get("sites", {})
    undecided: dict[str, int] = {}
    for segment, number in numbers.items():
        promotions = PromotionService(project, segment)
        if promotions.needs_gate_verdict(promotions.versions.get_version(number).number):
            undecided[segment] = number
    return undecided


def find_outdated_rates(project: Project) -> list[str]:
    """Return the segments whose champion needs the configured rate, with '' for the pooled one."""
    segments = Ledger(project).get_states()
    return [
        segment for segment in segments if PromotionService(project, segment).needs_rate_update()
    ]
