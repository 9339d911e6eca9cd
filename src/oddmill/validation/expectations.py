"""Validates rows against the contract with Great Expectations."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import great_expectations as gx
import numpy as np
import pandas as pd
from great_expectations.core import (
    ExpectationSuiteValidationResult,
    ExpectationValidationResult,
    RunIdentifier,
)
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
from great_expectations.render.renderer import ValidationResultsPageRenderer
from great_expectations.render.view import DefaultJinjaSectionView

from oddmill.dataset.rows import PARSE_ERROR
from oddmill.errors import SettingsError
from oddmill.inference.schema import Schema
from oddmill.io.columns import format_names, get_user_columns
from oddmill.validation.contract import (
    EXPECT_COLUMN_SET,
    EXPECT_MEDIAN_RANGE,
    EXPECT_NOT_NULL,
    EXPECT_ROW_COUNT,
    EXPECT_TYPE,
    EXPECT_UNIQUE_COUNT,
    Expectation,
    format_expectation,
    get_status_columns,
    is_presumed_normal,
)
from oddmill.validation.data_docs import mask_markup, write_batch_page

logging.getLogger("great_expectations").setLevel(logging.CRITICAL)

_QUARANTINE_REASON_COLUMN = "quarantine reason"
_MAX_PARSE_ERRORS = 1_000
_HEADER_TYPE_PREFIXES = ("expect_table_column", "expect_column_to_exist")
_AGGREGATE_TYPES = (EXPECT_COLUMN_SET, EXPECT_ROW_COUNT, EXPECT_MEDIAN_RANGE, EXPECT_UNIQUE_COUNT)

type ColumnChunkReader = Callable[[Collection[str]], Iterable[pd.DataFrame]]
"""Reads the requested columns of all rows of a batch, indexed by their position in it."""


@dataclass(frozen=True)
class ContractViolation:
    """A reason why a whole batch is invalid.

    Attributes:
        code: Identifies the cause for programs. Unlike `message`, it is stable.
        expectation: What failed. None if too many rows are quarantined.
    """

    code: str
    message: str
    expectation: Expectation | None = None


@dataclass
class ValidationResult:
    """The outcome for one batch, which is valid if there are no `violations`.

    Attributes:
        quarantine_mask: The rows that are unreadable or that fail a row-level expectation.
        quarantine_reasons: The reason for each readable row in quarantine, by its position.
        expectation_count: The number of expectations that were evaluated.
    """

    quarantine_mask: np.ndarray
    quarantine_reasons: dict[int, str] = field(default_factory=dict)
    expectation_count: int = 0
    violations: list[ContractViolation] = field(default_factory=list)

    @property
    def failures(self) -> list[str]:
        """The message of each violation."""
        return [violation.message for violation in self.violations]

    @property
    def failed_expectations(self) -> list[Expectation]:
        return [violation.expectation for violation in self.violations if violation.expectation]


def validate_rows(
    rows: pd.DataFrame,
    schema: Schema,
    contract: list[Expectation],
    max_quarantined: float,
    page_path: Path | None = None,
    title: str = "",
    read_columns: ColumnChunkReader | None = None,
) -> ValidationResult:
    """Validate one batch against `contract`.

    An expectation with `meta.min_rows` is statistical: it applies to the rows presumed normal, and
    only if there are that many. A row-level expectation without `mostly` quarantines rows.

    Args:
        rows: The typed rows of the batch, or a sample of them if `read_columns` is passed.
        schema: Their schema.
        contract: The expectations.
        max_quarantined: The largest fraction of quarantined rows in a valid batch.
        page_path: Where to write the batch's Data Docs.
        title: The title of that page.
        read_columns: Reads the whole batch. Inferred statistical expectations use the sample, and
            the others use every row of the columns that they name.

    Raises:
        SettingsError: An expectation is malformed.
    """
    columns = get_user_columns(rows)
    status_chunks = read_columns(get_status_columns(schema)) if read_columns else [rows]
    is_readable, is_normal, parse_errors = _classify_rows(status_chunks, schema)
    result = ValidationResult(~is_readable)

    # A missing column is reported once, not by each expectation on it.
    missing_columns = set(schema.columns) - set(columns)
    # Expectations that need the same rows and columns are evaluated together.
    groups: dict[tuple[bool, tuple[str, ...] | None], list[Expectation]] = {}
    for expectation in sorted(contract, key=_is_statistical):
        # The rows are already typed, so a value of another type makes its row unreadable.
        if (
            expectation["type"] != EXPECT_TYPE
            and expectation["kwargs"].get("column") not in missing_columns
        ):
            names = _get_referenced_columns(expectation, columns) if read_columns else None
            groups.setdefault((_is_statistical(expectation), names), []).append(expectation)

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        validator = _Validator()
        outcomes = []
        for (is_statistical, names), expectations in groups.items():
            mask = is_normal if is_statistical else is_readable
            if read_columns and names is not None:
                frame = _read_masked_columns(read_columns, names, mask)
            else:
                frame = rows.loc[mask[rows.index], columns]
            applicable = [
                expectation
                for expectation in expectations
                if max(expectation["meta"].get("min_rows", 0), 1) <= len(frame)
            ]
            outcomes += validator.evaluate_expectations(frame, applicable)
        for expectation, outcome in outcomes:
            if not outcome.success:
                _record_failure(result, expectation, outcome, schema)

        outcomes += _check_quarantine_limit(validator, result, parse_errors, max_quarantined)
        result.expectation_count = len(outcomes)
        if page_path:
            sections = _render_sections([outcome for _, outcome in outcomes], title, result)
            write_batch_page(page_path, title, result.failures, sections)
    return result


class _Validator:
    """An in-memory Great Expectations context."""

    def __init__(self) -> None:
        context = gx.get_context(mode="ephemeral")
        context.variables.progress_bars = ProgressBarsConfig(globally=False)
        asset = context.data_sources.add_pandas("oddmill").add_dataframe_asset("rows")
        self._batch_definition = asset.add_batch_definition_whole_dataframe("batch")

    def evaluate_expectations(
        self, rows: pd.DataFrame, expectations: list[Expectation]
    ) -> list[tuple[Expectation, Any]]:
        """Return each of `expectations` with Great Expectations' result for it on `rows`."""
        if not expectations:
            return []
        built = [_build_expectation(item, index) for index, item in enumerate(expectations)]
        # Only the complete format lists every failing row, and it is slow.
        needs_row_indices = any(map(_is_row_level, expectations))
        suite_result = self._batch_definition.get_batch({"dataframe": rows}).validate(
            gx.ExpectationSuite(name="contract", expectations=built),
            result_format="COMPLETE" if needs_row_indices else "SUMMARY",
        )
        return [
            (expectations[outcome.expectation_config.meta["index"]], outcome)
            for outcome in suite_result.results
        ]


def _classify_rows(
    chunks: Iterable[pd.DataFrame], schema: Schema
) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """Return masks of the readable and the presumed normal rows, and the first parse errors."""
    readable_masks = []
    normal_masks = []
    errors: dict[int, str] = {}
    for rows in chunks:
        readable_masks.append(rows[PARSE_ERROR].isna().to_numpy())
        normal_masks.append(is_presumed_normal(rows, schema))
        errors |= rows[PARSE_ERROR].dropna().iloc[: _MAX_PARSE_ERRORS - len(errors)].to_dict()
    return np.concatenate(readable_masks), np.concatenate(normal_masks), errors


def _is_statistical(expectation: Expectation) -> bool:
    return bool(expectation["meta"].get("min_rows"))


def _is_row_level(expectation: Expectation) -> bool:
    is_aggregate = expectation["type"] in _AGGREGATE_TYPES
    return not is_aggregate and expectation["kwargs"].get("mostly", 1) == 1


def _get_referenced_columns(expectation: Expectation, columns: list[str]) -> tuple[str, ...] | None:
    """Return the `columns` that `expectation` may read, or None if a sample is sufficient."""
    if expectation["type"].startswith(_HEADER_TYPE_PREFIXES) or (
        expectation["meta"].get("inferred") and _is_statistical(expectation)
    ):
        return None
    kwargs = expectation["kwargs"]
    names = [kwargs.get(key) for key in ("column", "column_A", "column_B")]
    names += kwargs.get("column_list") or []
    row_condition = str(kwargs.get("row_condition") or "")
    return tuple(name for name in columns if name in names or name in row_condition)


def _read_masked_columns(
    read_columns: ColumnChunkReader, names: tuple[str, ...], mask: np.ndarray
) -> pd.DataFrame:
    if not names:
        # Only the number of rows matters.
        return pd.DataFrame({"row": np.zeros(mask.sum(), bool)})
    return pd.concat(rows[mask[rows.index]] for rows in read_columns(names))


def _build_expectation(expectation: Expectation, index: int) -> Any:
    try:
        return ExpectationConfiguration(
            expectation["type"], expectation["kwargs"], meta={"index": index}
        ).to_domain_obj()
    except (gx.exceptions.GreatExpectationsError, ValueError, TypeError) as error:
        reason = " ".join(str(error).split())
        raise SettingsError(
            f"contract.json: {expectation['type']}: {reason}", code="invalid_contract"
        ) from error


def _record_failure(
    result: ValidationResult, expectation: Expectation, outcome: Any, schema: Schema
) -> None:
    """Quarantine the rows that fail a row-level `expectation`, or else add a violation."""
    failed_indices = outcome.result.get("unexpected_index_list")
    if failed_indices and _is_row_level(expectation):
        result.quarantine_mask[failed_indices] = True
        reason = f"fails {format_expectation(expectation)}"
        reasons = dict.fromkeys(map(int, failed_indices), reason)
        result.quarantine_reasons = reasons | result.quarantine_reasons
    else:
        code, message = _describe_failure(expectation, outcome, schema)
        result.violations.append(ContractViolation(code, message, expectation))


def _check_quarantine_limit(
    validator: _Validator,
    result: ValidationResult,
    parse_errors: dict[int, str],
    max_quarantined: float,
) -> list[tuple[Expectation, Any]]:
    """Add a violation to `result` if too many rows are quarantined.

    The limit is evaluated as an expectation, so that the Data Docs show it with the reasons.
    """
    mask = result.quarantine_mask
    reasons = np.full(len(mask), None, object)
    reasons[mask] = "unreadable"
    for index, reason in (parse_errors | result.quarantine_reasons).items():
        reasons[index] = reason
    kwargs = {"column": _QUARANTINE_REASON_COLUMN, "mostly": 1 - max_quarantined}
    expectation = {"type": "expect_column_values_to_be_null", "kwargs": kwargs, "meta": {}}
    frame = pd.DataFrame({_QUARANTINE_REASON_COLUMN: reasons}, dtype=object)
    outcomes = validator.evaluate_expectations(frame, [expectation])
    [(_, outcome)] = outcomes
    if not outcome.success:
        message = (
            f"{mask.sum():,} of {len(mask):,} rows are quarantined, over the"
            f" {max_quarantined:.0%} allowed; the first: {reasons[mask.argmax()]}"
        )
        result.violations.append(ContractViolation("quarantine_limit_exceeded", message))
    return outcomes


def _describe_failure(expectation: Expectation, outcome: Any, schema: Schema) -> tuple[str, str]:
    """Return the code and the message of a violation."""
    expectation_type = expectation["type"]
    column = expectation["kwargs"].get("column")
    description = format_expectation(expectation)
    details = outcome.result
    observed = details.get("observed_value")
    if not details:
        errors = [outcome.exception_info, *outcome.exception_info.values()]
        reasons = [error.get("exception_message") for error in errors if hasattr(error, "get")]
        reason = next(filter(None, reasons), "")
        return "evaluation_failed", f"cannot check that {description}: {reason}"
    if expectation_type == EXPECT_COLUMN_SET:
        mismatched = details["details"]["mismatched"]
        if mismatched.get("missing"):
            return "missing_column", f"missing columns: {format_names(mismatched['missing'])}"
        return "unexpected_column", f"unexpected columns: {format_names(mismatched['unexpected'])}"
    if expectation_type == EXPECT_NOT_NULL:
        percentage = details["unexpected_percent"]
        return "missing_values", f"{column!r} has missing values in {percentage:.0f}% of rows"
    if expectation_type == EXPECT_UNIQUE_COUNT and observed <= 1:
        if schema.traits.is_file_backed:
            return "constant_column", f"every {schema.traits.file_noun} is the same file"
        if observed:
            return "constant_column", f"{column!r} is constant"
        return "missing_values", f"{column!r} has no values"
    if observed is None:
        row_count = details.get("unexpected_count")
        return "unmet_expectation", f"expected that {description}, but it fails in {row_count} rows"
    observed_text = f"{observed:.6g}" if isinstance(observed, float) else observed
    message = f"expected that {description}, but found {observed_text}"
    if expectation_type == EXPECT_MEDIAN_RANGE:
        cause = "the camera or the lighting" if schema.traits.is_file_backed else "its unit"
        return "median_out_of_range", f"{message}; has {cause} changed?"
    return "unmet_expectation", message


def _mask_outcome(outcome: Any) -> ExpectationValidationResult:
    serialized = outcome.to_json_dict()
    kwargs = mask_markup(serialized["expectation_config"]["kwargs"])
    configuration = ExpectationConfiguration(outcome.expectation_config.type, kwargs)
    return ExpectationValidationResult(
        outcome.success, configuration, mask_markup(serialized["result"])
    )


def _render_sections(outcomes: list[Any], title: str, result: ValidationResult) -> list[str]:
    """Return Great Expectations' HTML for `outcomes`, with the markup in user data masked."""
    success_count = sum(bool(outcome.success) for outcome in outcomes)
    suite_result = ExpectationSuiteValidationResult(
        success=not result.violations,
        results=[_mask_outcome(outcome) for outcome in outcomes],
        suite_name="contract",
        statistics={
            "evaluated_expectations": len(outcomes),
            "successful_expectations": success_count,
            "unsuccessful_expectations": len(outcomes) - success_count,
            "success_percent": 100 * success_count / len(outcomes),
        },
        meta={
            "great_expectations_version": gx.__version__,
            "expectation_suite_name": "contract",
            "run_id": RunIdentifier(run_name=title),
            "active_batch_definition": {"data_asset_name": title},
            "batch_spec": {"data_asset_name": title},
        },
    )
    view = DefaultJinjaSectionView()
    sections = ValidationResultsPageRenderer().render(suite_result).sections
    # The first section is an overview of a stored run, which these results do not have.
    return [
        view.render({"section": section.to_json_dict(), "section_loop": {"index": index}})
        for index, section in enumerate(sections[1:])
    ]
