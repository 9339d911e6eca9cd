"""A batch of predictions, and its serialized form in the log."""

import hashlib
import io
from compression import zstd
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import orjson

from oddmill.errors import DataError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import Schema
from oddmill.inference.scorer import Scorer
from oddmill.modality import get_modality


@dataclass(frozen=True)
class PredictionBatch:
    """Rows that one version scored. Row i has the prediction id `{writer_id}-{first_index + i}`.

    Attributes:
        results: Shape (n, 4): Unix time, score, p-value and flag.
        ids: Each row's value in the id column, if any.
        inputs: The typed inputs. None if only their `digests` are logged.
        shadow_results: Shape (n, 2): the p-value and flag from `shadow_version`.
    """

    writer_id: str
    first_index: int
    version: int
    results: np.ndarray
    ids: list[str | None]
    inputs: FeatureBatch | None = None
    digests: list[str] | None = None
    shadow_version: int | None = None
    shadow_results: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.results)

    def get_prediction_ids(self) -> list[str]:
        """Return the prediction id of each row."""
        indices = range(self.first_index, self.first_index + len(self))
        return [f"{self.writer_id}-{index}" for index in indices]

    def get_display_names(self) -> list[str | None]:
        """Return a name to show for each row, or None for a row without an id."""
        if self.inputs is None:
            return [row_id and f"Row {row_id}" for row_id in self.ids]
        presenter = get_modality(self.inputs.schema.modality).get_presenter()
        return presenter.get_row_names(self.inputs, self.ids)

    @classmethod
    def concatenate(cls, batches: list[Self]) -> Self:
        """Join consecutive `batches` of one writer and version, before `prepare_for_log`."""
        inputs = [batch.inputs for batch in batches if batch.inputs is not None]
        return replace(
            batches[0],
            results=np.concatenate([batch.results for batch in batches]),
            ids=[row_id for batch in batches for row_id in batch.ids],
            inputs=FeatureBatch.concatenate(inputs),
        )

    def slice_rows(self, start: int, stop: int) -> Self:
        """Return the rows from `start` to `stop`, with their prediction ids unchanged."""
        rows = slice(start, stop)
        return replace(
            self,
            first_index=self.first_index + start,
            results=self.results[rows],
            ids=self.ids[rows],
            inputs=None if self.inputs is None else self.inputs.take(rows),
        )

    def prepare_for_log(self, shadow: Scorer | None, digests_only: bool) -> Self:
        """Return the batch with the results of `shadow`, if that can read the inputs.

        With `digests_only`, the inputs are replaced by their digests.
        """
        assert self.inputs is not None
        batch = self
        if shadow is not None:
            with suppress(DataError):
                scores = shadow.score_batch(shadow.conform_to_schema(self.inputs))
                results = np.column_stack(shadow.apply_threshold(scores))
                batch = replace(self, shadow_version=shadow.version, shadow_results=results)
        if digests_only:
            return replace(batch, inputs=None, digests=compute_input_digests(self.inputs))
        return batch

    def to_bytes(self) -> bytes:
        """Return a line of JSON followed by NumPy arrays, compressed with Zstandard."""
        arrays = {"results": self.results, "shadow": self.shadow_results}
        non_numeric_columns = {}
        if self.inputs is not None:
            arrays["numbers"] = self.inputs.numeric_values
            non_numeric_columns = {
                name: column.tolist() for name, column in self.inputs.non_numeric_columns.items()
            }
        arrays = {name: array for name, array in arrays.items() if array is not None}
        header = {
            "arrays": list(arrays),
            "others": non_numeric_columns,
            "ids": self.ids,
            "digests": self.digests,
            "shadow_version": self.shadow_version,
        }
        buffer = io.BytesIO()
        buffer.write(orjson.dumps(header) + b"\n")
        for array in arrays.values():
            np.save(buffer, np.asfortranarray(array))
        return zstd.compress(buffer.getvalue(), level=1)

    @classmethod
    def from_bytes(
        cls, writer_id: str, first_index: int, version: int, payload: bytes, schema: Schema
    ) -> Self:
        """Decode a `payload` from `to_bytes`. `schema` is that of `version`."""
        buffer = io.BytesIO(zstd.decompress(payload))
        header = orjson.loads(buffer.readline())
        arrays = {name: np.load(buffer) for name in header["arrays"]}
        non_numeric_columns = {
            name: np.array(column, object if schema.features[name] == "category" else float)
            for name, column in header["others"].items()
        }
        inputs = None
        if "numbers" in arrays:
            inputs = FeatureBatch(schema, arrays["numbers"], non_numeric_columns, {})
        return cls(
            writer_id=writer_id,
            first_index=first_index,
            version=version,
            results=arrays["results"],
            ids=header["ids"],
            inputs=inputs,
            digests=header["digests"],
            shadow_version=header["shadow_version"],
            shadow_results=arrays.get("shadow"),
        )


def compute_input_digests(inputs: FeatureBatch) -> list[str]:
    """Return the SHA-256 of each row of `inputs`, as a JSON array in the model's column order."""
    rows = zip(*(column.tolist() for column in inputs.get_columns().values()), strict=True)
    return [hashlib.sha256(orjson.dumps(row)).hexdigest() for row in rows]
