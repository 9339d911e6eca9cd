"""A lineage as a tree of short statements, for the terminal and for the model card."""

from enum import StrEnum
from typing import Any, NamedTuple

_MAX_LISTED_BATCHES = 12
_MAIN_PACKAGES = (
    "torch",
    "scikit-learn",
    "onnxruntime",
    "onnxruntime-gpu",
    "mlflow",
    "prefect",
    "dvc",
    "great_expectations",
)


class NodeKind(StrEnum):
    """What a node describes. All but the last two are the sections of a lineage."""

    PREDICTION = "prediction"
    DECISION = "decision"
    MODEL = "model"
    EVALUATION = "evaluation"
    SETTINGS = "settings"
    CODE = "code"
    DATA = "data"
    INPUT = "input"
    DETAIL = "detail"


class LineageNode(NamedTuple):
    text: str
    children: tuple[LineageNode, ...] = ()
    kind: NodeKind = NodeKind.DETAIL


def format_display_time(timestamp: str) -> str:
    """Format a ledger `timestamp` for display, to the second."""
    return f"{timestamp[:10]} {timestamp[11:19]} UTC"


def build_lineage_tree(lineage: dict[str, Any]) -> LineageNode:
    """Convert the result of `get_version_lineage` into a tree with one child per section."""
    model = lineage["model"]
    runs = lineage["runs"]
    registered = lineage["registered"]
    title = f"Version {lineage['version']} ({lineage['status']})"
    if "at" in lineage:
        title = (
            f"At {format_display_time(lineage['at'])} the champion was version"
            f" {lineage['version']} (now: {lineage['status']})"
        )
    title += f", the detector of {lineage['site']}" if "site" in lineage else ""
    sections = [
        *([_build_prediction_section(lineage["prediction"])] if "prediction" in lineage else []),
        _build_decision_section(lineage),
        _build_section(
            NodeKind.MODEL,
            f"{model['candidate']}, registered {format_display_time(registered['at'])}"
            f" by {registered['actor']}",
            f"{model['uri']}, SHA-256 {model['sha256']}",
            *_describe_backbone(lineage.get("evaluation", {})),
            f"MLflow run {runs['mlflow']}",
            (
                f"Prefect flow run {runs['prefect']}"
                if runs["prefect"]
                else "No Prefect run: made by `dvc repro`"
            ),
        ),
    ]
    if "data" not in lineage:
        digests = [f"{name} {digest}" for name, digest in lineage["digests"].items()]
        text = "its files were deleted; the ledger keeps their digests"
        return LineageNode(title, (*sections, _build_section(NodeKind.DATA, text, *digests)))
    return LineageNode(
        title,
        (
            *sections,
            _build_evaluation_section(lineage),
            _build_settings_section(lineage),
            _build_code_section(lineage),
            _build_data_section(lineage),
        ),
    )


def format_lineage_tree(node: LineageNode, indent: str = "") -> str:
    """Draw `node` with box-drawing characters. `indent` prefixes its descendants' lines."""
    label = "input" if node.kind is NodeKind.INPUT else node.kind.capitalize()
    lines = [node.text if node.kind is NodeKind.DETAIL else f"{label}: {node.text}"]
    for number, child in enumerate(node.children, 1):
        branch, child_indent = ("└─ ", "   ") if number == len(node.children) else ("├─ ", "│  ")
        lines.append(indent + branch + format_lineage_tree(child, indent + child_indent))
    return "\n".join(lines)


def _build_node(text: str, *children: str | LineageNode) -> LineageNode:
    return LineageNode(
        text, tuple(LineageNode(child) if isinstance(child, str) else child for child in children)
    )


def _build_section(kind: NodeKind, text: str, *children: str | LineageNode) -> LineageNode:
    return _build_node(text, *children)._replace(kind=kind)


def _describe_backbone(evaluation: dict[str, Any]) -> list[str]:
    if backbone := evaluation.get("backbone"):
        revision = f" at revision {backbone['revision']}" if backbone["revision"] else ""
        return [f"backbone {backbone['name']}{revision}, SHA-256 {backbone['sha256']}"]
    return evaluation.get("notes", [])


def _build_prediction_section(prediction: dict[str, Any]) -> LineageNode:
    verdict = "an alarm" if prediction["is_anomaly"] else "no alarm"
    values = ", ".join(f"{name}={value}" for name, value in (prediction["input"] or {}).items())
    return _build_section(
        NodeKind.PREDICTION,
        f"{prediction['prediction_id']} at {format_display_time(prediction['at'])}"
        + (f", for id {prediction['id']}" if prediction["id"] else ""),
        f"score {prediction['score']:.3f}, p-value {prediction['p_value']:.3g}: {verdict}",
        LineageNode(values, kind=NodeKind.INPUT)
        if values
        else f"SHA-256 of the input: {prediction['input_sha256']}",
    )


def _build_decision_section(lineage: dict[str, Any]) -> LineageNode:
    decision = lineage["decision"]
    if decision is None:
        return _build_section(NodeKind.DECISION, "none yet")
    lines = [
        f"by {decision['actor']}, {format_display_time(decision['at'])},"
        f" ledger entry {decision['seq']}"
    ]
    verdict_details = [
        d["details"]
        for d in lineage["decisions"]
        if "evidence" in d["details"] and d["seq"] <= decision["seq"]
    ]
    if verdict_details:
        evidence = verdict_details[-1]["evidence"]
        verdict = verdict_details[-1]["verdict"]
        checks = ", ".join(
            f"{check['name']} {'passed' if check['passed'] else 'FAILED'}"
            for check in verdict["checks"]
        )
        lines.append(f"gate: {verdict['action']}, since {verdict['reason']}")
        lines.append(f"checks: {checks}")
        lines.append(f"holdout: {evidence['rows']:,} rows, use number {evidence['uses']}")
    other_decisions = [
        f"also {format_display_time(d['at'])}, {d['actor']}: {d['summary']}"
        for d in lineage["decisions"]
        if d["seq"] != decision["seq"]
    ]
    return _build_section(NodeKind.DECISION, decision["summary"], *lines, *other_decisions)


def _build_evaluation_section(lineage: dict[str, Any]) -> LineageNode:
    evaluation = lineage["evaluation"]
    leaderboard = evaluation["leaderboard"]
    test = evaluation.get("test")
    unit = leaderboard.get("unit", "rows")
    winner = next(s for s in leaderboard["standings"] if s["name"] == leaderboard["winner"])
    return _build_section(
        NodeKind.EVALUATION,
        f"AUROC {100 * winner[leaderboard['basis']]:.1f} on {leaderboard['basis']}, with"
        f" {leaderboard['rows']:,} held-out {unit}",
        f"chosen because {leaderboard['why']}",
        *([f"AUROC {100 * test['auroc']:.1f} on the test set"] if test else []),
        f"trained on {evaluation['trained_rows']:,} {unit}: {evaluation['known_anomalies']:,} known"
        f" anomalies, {evaluation['trimmed_rows']:,} removed as likely contamination",
        *(f"{name} failed: {reason}" for name, reason in leaderboard["failures"].items()),
    )


def _build_settings_section(lineage: dict[str, Any]) -> LineageNode:
    settings = lineage["settings"]
    return _build_section(
        NodeKind.SETTINGS,
        f"seed {settings['seed']}, false_alarm_rate {settings['false_alarm_rate']}",
        f"SHA-256 {lineage['digests']['settings']}",
    )


def _build_code_section(lineage: dict[str, Any]) -> LineageNode:
    code = lineage["code"]
    packages = lineage["packages"]
    commits = [
        f"{name} at commit {state['commit']},"
        f" {'with uncommitted changes' if state['dirty'] else 'clean'}"
        for name, state in (("oddmill", code["oddmill_git"]), ("project", code["project_git"]))
        if state
    ]
    main_packages = ", ".join(
        f"{name} {packages[name]}" for name in _MAIN_PACKAGES if name in packages
    )
    return _build_section(
        NodeKind.CODE,
        f"oddmill {code['oddmill']} on Python {code['python']}, {code['platform']}",
        f"SHA-256 {code['code']}",
        *(commits or ["not in a git repository"]),
        f"{len(packages)} packages, among them {main_packages}",
    )


def _build_data_section(lineage: dict[str, Any]) -> LineageNode:
    data = lineage["data"]
    checks = lineage["validation"]
    batches = [
        _build_node(
            f"batch {check['id']} ({check['origin']}): {check['status']}; {check['rows']:,} rows,"
            f" {check['quarantined']:,} quarantined, {check['expectations']} expectations",
            *check["reasons"],
            *(
                f"SHA-256 {p['sha256']}, DVC {p['dvc_md5']}"
                + "".join(f"; files in {pack}" for pack in p.get("packs", ()))
                for p in data["partitions"]
                if p["batch"] == check["id"]
            ),
        )
        for check in checks[-_MAX_LISTED_BATCHES:]
    ]
    omitted_count = len(checks) - _MAX_LISTED_BATCHES
    earlier = [f"{omitted_count} earlier batches are in the JSON"] if omitted_count > 0 else []
    return _build_section(
        NodeKind.DATA, f"{data['rows']:,} rows from {data['source']}", *earlier, *batches
    )
