"""Telling ordinary JPEGs from those that only a forgiving decoder accepts.

Pillow shrugs off stray markers, a missing end and rare codings that stop DALI or nvJPEG, so a
successful decode alone does not show that a file's bytes are safe to keep.
"""

import re

_FRAMES = {0xC0, 0xC1, 0xC2}  # Baseline, extended and progressive Huffman coding.
_SCAN, _END = 0xDA, 0xD9
# Also allowed: Huffman and quantisation tables, the restart interval, comments and APPn.
_SEGMENTS = _FRAMES | {_SCAN, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}
# Within a scan, FF 00 is an escaped byte and FF D0 to D7 are restarts. Anything else ends it.
_MARKER_IN_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_LUMA_SAMPLINGS = {0x11, 0x21, 0x12, 0x22}  # 4:4:4, 4:2:2, 4:4:0 and 4:2:0.


def is_ordinary_jpeg(data: bytes) -> bool:
    """Whether it is one 8-bit, three-channel frame in unbroken segments, with an end marker."""
    at, frames, scans = 2, 0, 0
    while data[at : at + 1] == b"\xff" and at + 1 < len(data):
        marker = data[at + 1]
        if marker == _END:
            return frames == 1 and scans > 0
        length = int.from_bytes(data[at + 2 : at + 4])
        if marker not in _SEGMENTS or length < 2:
            return False
        body = data[at + 4 : at + 2 + length]
        at += 2 + length
        if marker in _FRAMES:
            frames += 1
            progressive = marker == 0xC2
            if not _is_ordinary_frame(body):
                return False
        elif marker == _SCAN:
            scans += 1
            following = _MARKER_IN_SCAN.search(data, at)
            if not frames or following is None:
                return False
            at = following.start()
            # A decoder may stop after a sequential scan of all channels, and miss damage past it.
            if not progressive and data[at + 1] != _END:
                return False
    return False


def _is_ordinary_frame(body: bytes) -> bool:
    """Whether a frame header says 8 bits, three channels and a common chroma subsampling."""
    if len(body) != 15 or body[0] != 8:
        return False
    return body[7] in _LUMA_SAMPLINGS and body[10] == body[13] == 0x11
