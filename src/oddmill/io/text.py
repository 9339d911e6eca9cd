"""Decodes a text file into blocks of complete rows in UTF-8."""

import codecs
import math
import re
from collections.abc import Iterable, Iterator
from typing import IO

import charset_normalizer

from oddmill.errors import DataError

MAX_ROW_BYTES = 16 << 20


def iter_utf8_blocks(file: IO[bytes], encoding: str | None, block_bytes: int) -> Iterator[bytes]:
    """Yield the content of `file` as UTF-8, reading about `block_bytes` at a time.

    The first block that is not ASCII determines the encoding: UTF-8, UTF-16 or `encoding`.

    Raises:
        DataError: The file is not valid in any of them.
    """
    decoder = None
    detected_encoding = ""
    while block := file.read(block_bytes + block_bytes % 2):
        if decoder is None and block.isascii():
            yield block
            continue
        if decoder is None:
            # A partial character defeats detection. Two ASCII bytes end one in any encoding.
            while (
                len(block) < block_bytes + 4_096
                and not block[-2:].isascii()
                and (extra_bytes := file.read(2))
            ):
                block += extra_bytes
            detected_encoding = _detect_encoding(block, encoding)
            decoder = codecs.getincrementaldecoder(detected_encoding)()
        try:
            yield decoder.decode(block).encode()
        except UnicodeError:
            raise DataError(
                f"invalid {detected_encoding} byte sequence; convert the file to one encoding",
                code="invalid_encoding",
            ) from None
    if decoder and decoder.getstate()[0]:
        raise DataError(
            "the file ends within a character, so it may be truncated", code="invalid_encoding"
        )


def _detect_encoding(block: bytes, declared_encoding: str | None) -> str:
    """Legacy encodings are never guessed: a table has too little text to distinguish them."""
    allowed = ["utf_8", "utf_16", declared_encoding or "ascii"]
    match = charset_normalizer.from_bytes(
        block, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if match is None:
        encodings = f"UTF-8, {declared_encoding}" if declared_encoding else "UTF-8"
        raise DataError(
            f"the file is not valid {encodings} or UTF-16; set `encoding`, such as"
            " --encoding cp1252 for a file from Windows in a Western language",
            code="invalid_encoding",
        )
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def align_blocks_to_rows(
    blocks: Iterable[bytes], balanced_quotes: re.Pattern[bytes] | None = None
) -> Iterator[bytes]:
    """Yield the bytes of `blocks`, split only after line ends outside quotes.

    `balanced_quotes` matches up to the first unclosed quote.

    Raises:
        DataError: A quote is never closed, or a row exceeds `MAX_ROW_BYTES`.
    """
    remainder = b""
    for block in blocks:
        block = remainder + block
        split_offset = _find_last_line_end(block, len(block))
        while (
            balanced_quotes
            and b'"' in block
            and (end := _find_match_end(balanced_quotes, block, split_offset)) < split_offset
        ):
            split_offset = _find_last_line_end(block, end)
        remainder = block[split_offset:]
        if split_offset:
            yield block[:split_offset]
        if len(remainder) > MAX_ROW_BYTES:
            break
    if (
        balanced_quotes
        and _find_match_end(balanced_quotes, remainder, len(remainder)) < len(remainder)
        and len(remainder.splitlines()) > 1
    ):
        row_start = remainder.splitlines()[0][:200].decode(errors="ignore")
        raise DataError(f'unclosed quote (") in the row {row_start!r}', code="unclosed_quote")
    if len(remainder) > MAX_ROW_BYTES:
        raise DataError(
            f"a row exceeds the limit of {MAX_ROW_BYTES >> 20} MB", code="limit_exceeded"
        )
    if remainder:
        yield remainder


def _find_match_end(pattern: re.Pattern[bytes], block: bytes, stop: int) -> int:
    match = pattern.match(block, 0, stop)
    return match.end() if match else 0


def _find_last_line_end(block: bytes, stop: int) -> int:
    line_feed = block.rfind(b"\n", 0, stop)
    # A carriage return at the very end may be the first byte of CRLF.
    return max(line_feed, block.rfind(b"\r", line_feed + 1, min(stop, len(block) - 1))) + 1
