"""A disk cache of rows that were sampled from large batches, which avoids reading those again."""

from pathlib import Path

import pandas as pd
import pyarrow as pa

from oddmill.io.disk_cache import DiskCache

_MAX_ENTRIES = 40


def create_sample_cache(cache_directory: Path | None) -> DiskCache[pd.DataFrame]:
    """Return a cache of frames, with their index and `attrs`. None as the directory disables it."""
    directory = cache_directory / "excerpts" if cache_directory else None
    return DiskCache(directory, _read_sample, _write_sample, _MAX_ENTRIES)


def _read_sample(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path, page_checksum_verification=True)
    except pa.ArrowException as error:
        raise ValueError(f"{path} is corrupt") from error


def _write_sample(path: Path, rows: pd.DataFrame) -> None:
    rows.to_parquet(path, use_dictionary=False, write_page_checksum=True)
