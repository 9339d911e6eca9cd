"""Lays out a lineage as a layered graph, from batches at the top to the prediction."""

from itertools import pairwise
from typing import Any, NamedTuple

from oddmill.audit.lineage_tree import LineageNode, build_lineage_tree
from oddmill.console.templating import format_count

_MAX_BATCH_STEPS = 3
_CAPTIONS_BY_ENTRY_KIND = {"approve": "Approved", "rollback": "Restored"}
_CAPTIONS_BY_ACTION = {
    "promote": "Promoted",
    "keep": "Lost",
    "reject": "Rejected",
    "hold": "Held",
    "await approval": "Awaits approval",
}


class LineageStep(NamedTuple):
    """A vertex of the graph.

    Attributes:
        details: The subtree that `oddmill lineage` prints for this step.
        target_id: The id of the step that consumed this one, if any.
    """

    id: str
    kind: str
    caption: str
    details: LineageNode
    target_id: str | None


class LineageGraph(NamedTuple):
    title: str
    layers: list[list[LineageStep]]

    def select_step(self, step_id: str) -> LineageStep:
        """Return the step with `step_id`, or else the last step."""
        steps = [step for layer in self.layers for step in layer]
        return next((step for step in steps if step.id == step_id), steps[-1])

    def compute_edges(self) -> list[list[tuple[float, float]]]:
        """Return the start and end x of each edge, in percent, per pair of adjacent layers."""
        positions = [
            {
                step.id: round(100 * (index + 0.5) / len(layer), 2)
                for index, step in enumerate(layer)
            }
            for layer in self.layers
        ]
        return [
            [(upper[step.id], lower[step.target_id]) for step in layer if step.target_id in lower]
            for layer, (upper, lower) in zip(self.layers, pairwise(positions), strict=False)
        ]


def build_lineage_graph(lineage: dict[str, Any]) -> LineageGraph:
    """Return the graph of `lineage`, a document as `oddmill lineage --json` prints it."""
    tree = build_lineage_tree(lineage)
    nodes_by_kind: dict[str, LineageNode] = {node.kind: node for node in tree.children}

    def make_step(kind: str, caption: str, target_id: str | None) -> LineageStep:
        return LineageStep(kind, kind, caption, nodes_by_kind[kind], target_id)

    if "data" in lineage:
        leaderboard = lineage["evaluation"]["leaderboard"]
        evaluation_caption = f"{leaderboard['winner']} won, on {leaderboard['basis']}"
        layers = [
            _make_batch_steps(lineage["validation"], nodes_by_kind["data"]),
            [
                make_step("settings", f"seed {lineage['seed']}", "evaluation"),
                make_step("data", format_count(lineage["data"]["rows"], "row"), "evaluation"),
                make_step("code", f"oddmill {lineage['code']['oddmill']}", "evaluation"),
            ],
            [make_step("evaluation", evaluation_caption, "model")],
        ]
    else:
        layers = [[make_step("data", "Released; digests kept", "model")]]
    layers.append([make_step("model", f"Version {lineage['version']}", "decision")])
    layers.append([make_step("decision", _format_decision(lineage["decision"]), "prediction")])
    if prediction := lineage.get("prediction"):
        caption = "Alarm" if prediction["is_anomaly"] else "No alarm"
        layers.append([make_step("prediction", caption, None)])
    return LineageGraph(tree.text, layers)


def _make_batch_steps(checks: list[dict[str, Any]], data_node: LineageNode) -> list[LineageStep]:
    """Return a step for each of the newest batches, after one step for all earlier batches."""
    newest = checks if len(checks) <= _MAX_BATCH_STEPS else checks[1 - _MAX_BATCH_STEPS :]
    steps = [
        LineageStep(
            check["id"],
            "batch",
            check["origin"],
            node,
            "data" if check["status"] in ("admitted", "accepted") else None,
        )
        for check, node in zip(newest, data_node.children[-len(newest) :], strict=True)
    ]
    if earlier_count := len(checks) - len(newest):
        caption = f"{earlier_count:,} earlier"
        node = LineageNode(f"{caption} batches", data_node.children[: -len(newest)])
        steps.insert(0, LineageStep("earlier", "batches", caption, node, "data"))
    return steps


def _format_decision(decision: dict[str, Any] | None) -> str:
    if decision is None:
        return "None yet"
    caption = (
        _CAPTIONS_BY_ENTRY_KIND.get(decision["kind"])
        or _CAPTIONS_BY_ACTION[decision["details"]["action"]]
    )
    return f"{caption}, {decision['at'][:10]}"
