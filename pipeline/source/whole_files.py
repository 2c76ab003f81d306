"""Tells a picture file that is all there from one whose upload is still under way."""

import numpy as np

from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.picture_files import open_picture, upright_size
from placerd.pipeline.source.frames import MAX_DECODED_PIXELS

_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", 0xDA, b"\xff\xd9"
_PNG_START, _PNG_END = b"\x89PNG", b"\0\0\0\0IEND\xaeB`\x82"


def has_end_marker(file: bytes) -> bool:
    """Whether its format says where it ends."""
    return file.startswith((_JPEG_START, _PNG_START))


def is_whole(file: bytes) -> bool:
    """A decoder is no judge of a JPEG: it reads the zeros of a half-filled file as a picture."""
    if file.startswith(_JPEG_START):
        return file.find(_JPEG_END, _jpeg_scan_offset(file)) >= 0
    if file.startswith(_PNG_START):
        return _PNG_END in file
    try:
        width, height = upright_size(file)
        if width * height <= MAX_DECODED_PIXELS:
            open_picture(np.frombuffer(file, np.uint8))
    except InputError:
        return False
    return True


def _jpeg_scan_offset(file: bytes) -> int:
    """Where the pixels begin. A thumbnail before them has an end marker of its own."""
    offset = len(_JPEG_START)
    while 0 <= (offset := file.find(b"\xff", offset)) <= len(file) - 4:
        marker = file[offset + 1]
        if marker == _JPEG_SCAN:
            return offset
        is_padding = marker in (0x00, 0xFF)
        offset += 1 if is_padding else 2 + int.from_bytes(file[offset + 2 : offset + 4])
    return len(file)
