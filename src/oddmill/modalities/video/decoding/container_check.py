"""Detects truncated video files from the lengths that their containers declare.

FFmpeg decodes a truncated file up to its end without an error. Its durations are no evidence
either: they include frames removed by edit lists, and audio that is longer than the video.
"""

import os
from collections.abc import Callable
from typing import BinaryIO

# Any other data after these boxes is a trailer, which some phones append.
_MP4_BOX_TYPES = (
    b"ftyp",
    b"moov",
    b"mdat",
    b"moof",
    b"free",
    b"skip",
    b"wide",
    b"sidx",
    b"styp",
    b"uuid",
)
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_TS_PACKET_BYTES = 188
_MPEG_PACK_START = b"\x00\x00\x01\xba"
_TAIL_BYTES = 1 << 17


def count_missing_bytes(file: BinaryIO) -> int:
    """Return how many bytes the elements of an MP4, AVI, Matroska or MPEG file extend past its end.

    MPEG files and live recordings declare no total length, so truncation exactly between two
    elements is not detected.
    """
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = file.read(2 * _TS_PACKET_BYTES + 1)
    if header[4:8] in _MP4_BOX_TYPES:
        return _count_overrun_bytes(file, file_size, _parse_mp4_box_length)
    if header.startswith(b"RIFF"):
        return _count_overrun_bytes(file, file_size, _parse_riff_length)
    if header.startswith(_MATROSKA_MAGIC):
        return _count_overrun_bytes(file, file_size, _parse_matroska_element_length)
    if header.startswith(_MPEG_PACK_START):
        last_pack_offset = file.seek(max(file_size - _TAIL_BYTES, 0)) + max(
            file.read().rfind(_MPEG_PACK_START), 0
        )
        return _count_overrun_bytes(file, file_size, _parse_mpeg_pack_length, last_pack_offset)
    return -file_size % _TS_PACKET_BYTES if header[::_TS_PACKET_BYTES] == b"GGG" else 0


def _count_overrun_bytes(
    file: BinaryIO, file_size: int, parse_length: Callable[[bytes], int], offset: int = 0
) -> int:
    """Walk the elements from `offset`. `parse_length` returns 0 if a header declares no length."""
    while offset < file_size:
        file.seek(offset)
        header = file.read(16)
        length = parse_length(header)
        offset += length
        if not length or (header.startswith(_MATROSKA_SEGMENT_ID) and length > 12):
            break
    return max(offset - file_size, 0)


def _parse_mp4_box_length(header: bytes) -> int:
    if header[4:8] not in _MP4_BOX_TYPES:
        return 0
    length = int.from_bytes(header[:4])
    return int.from_bytes(header[8:]) if length == 1 else length


def _parse_riff_length(header: bytes) -> int:
    length = int.from_bytes(header[4:8], "little")
    is_declared = header.startswith(b"RIFF") and 0 < length < 0xFFFFFFFF
    return 8 + length + length % 2 if is_declared else 0


def _parse_mpeg_pack_length(header: bytes) -> int:
    if header.startswith(_MPEG_PACK_START):
        return 14 + header[13] % 8 if len(header) >= 14 and header[4] >> 6 == 1 else 12
    return 6 + int.from_bytes(header[4:6]) if _MPEG_PACK_START < header[:4] < b"\x00\x00\x02" else 0


def _parse_matroska_element_length(header: bytes) -> int:
    """Return the element's length, or only its header's if a live recording left it unknown.

    In that case the caller continues with the child elements.
    """
    header = header.ljust(16, b"\x80")
    id_bytes = 9 - header[0].bit_length()
    size_bytes = 9 - header[id_bytes].bit_length()
    if id_bytes > 4 or size_bytes > 8:
        return 0
    unknown_length = (1 << 7 * size_bytes) - 1
    length = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown_length
    return id_bytes + size_bytes + (0 if length == unknown_length else length)
