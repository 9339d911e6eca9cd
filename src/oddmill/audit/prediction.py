"""The lineage of one logged prediction."""

from datetime import UTC, datetime
from typing import Any

import orjson

from oddmill.audit.lineage import get_version_lineage
from oddmill.monitoring.log import PredictionLog
from oddmill.registry.ledger.store import format_timestamp
from oddmill.registry.versions import VersionRegistry


def get_prediction_lineage(versions: VersionRegistry, prediction_id: str) -> dict[str, Any]:
    """Return the logged prediction `prediction_id`, with the lineage of its version."""
    [(block, row)] = PredictionLog(versions.project).find_predictions([prediction_id])
    seconds, score, p_value, is_anomaly = block.results[row].tolist()
    time = datetime.fromtimestamp(seconds, UTC)
    prediction = {
        "prediction_id": prediction_id,
        "at": format_timestamp(time),
        "id": block.ids[row],
        "score": score,
        "p_value": p_value,
        "is_anomaly": bool(is_anomaly),
        "input": None,
        "input_sha256": block.digests[row] if block.digests else None,
    }
    if block.inputs is not None:
        text = (
            block.inputs.take(slice(row, row + 1))
            .to_frame()
            .to_json(orient="records", date_format="iso", double_precision=15)
        )
        prediction["input"] = orjson.loads(text)[0]
    # The relevant decision is the one that had made this version champion at the time.
    entry = versions.for_version(block.version).ledger.get_entry_as_of(time)
    champion_entry_seq = (
        entry.body.state.champion_entry_seq
        if entry and entry.body.state.champion == block.version
        else None
    )
    return {"prediction": prediction} | get_version_lineage(
        versions,
        block.version,
        versions.ledger.get_entry(champion_entry_seq) if champion_entry_seq else None,
    )
