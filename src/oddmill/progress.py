"""Progress bars, which appear on a terminal after three seconds and are cleared at the end."""

from collections.abc import Callable, Iterable, Iterator

from tqdm import tqdm


def track_progress[T](
    items: Iterable[T], unit: str = "candidate", total: int | None = None
) -> Iterable[T]:
    """Iterate over `items` with a progress bar that counts them in `unit`, out of `total`."""
    return tqdm(items, total=total, unit=unit, delay=3, leave=False, disable=None)


def track_row_progress[T](
    chunks: Iterable[T], count_rows: Callable[[T], int], total: int | None = None
) -> Iterator[T]:
    """As `track_progress`, but advance by `count_rows` of each of `chunks`."""
    with tqdm(
        total=total, unit=" rows", unit_scale=True, delay=3, leave=False, disable=None
    ) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(count_rows(chunk))
