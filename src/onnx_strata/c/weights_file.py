"""The file of `--weights=external` and `incbin`: its bytes, its macros, and the C that refuses any other file."""

from __future__ import annotations

import hashlib
import struct
import zlib

from onnx_strata.c.text import comment
from onnx_strata.dialects.storage import WEIGHTS_HEAD_SIZE

VERSION = 1
_MAGIC = b"STRATAWT"
"""The head is the magic, the version, a zero word, the file's size and the fingerprint, little-endian; then zeros."""
_FINGERPRINT_SIZE = 8
"""The start of the weights' SHA-256. It ends the file too, so that a copy that was cut short shows."""
_CHECKED_WORDS = (0, 1, 2, 6, 7)


def seal(file: bytearray) -> None:
    """Fills in the head of a file that holds its weights, and adds its end."""
    file += bytes(-len(file) % _FINGERPRINT_SIZE)
    file += hashlib.sha256(memoryview(file)[WEIGHTS_HEAD_SIZE:]).digest()[:_FINGERPRINT_SIZE]
    struct.pack_into("<8sIIQ8s", file, 0, _MAGIC, VERSION, 0, len(file), file[-_FINGERPRINT_SIZE:])


def spell_macros(file: bytearray, name: str, macro: str, alignment: int) -> list[str]:
    return [
        *comment([f"The file {name}, which the caller places in memory."]),
        f"#define {macro}_WEIGHTS_SIZE {len(file)}",
        f"#define {macro}_WEIGHTS_ALIGN {alignment}",
        f"#define {macro}_WEIGHTS_CRC32 {zlib.crc32(file):#010x}u /* of the whole file, as zlib computes it */",
    ]


def spell_test(file: bytearray, function: str, alignment: int) -> list[str]:
    """A function that tells whether a pointer leads to this file. It reads the end only after the head matches."""
    last = len(file) // 4
    words = {n: int.from_bytes(file[4 * n : 4 * n + 4], "little") for n in (*_CHECKED_WORDS, last - 2, last - 1)}
    return [
        "/* Whether these are the weights that this file was written with: by their format and their fingerprint. */",
        f"STRATA_CODE static int {function}(const void *weights) {{",
        "    const uint32_t *const word = (const uint32_t *)weights;",
        f"    if (!weights || (uintptr_t)weights % {alignment} != 0) return 0;",
        *(f"    if (word[{n}] != {value:#010x}u) return 0;" for n, value in words.items()),
        "    return 1;",
        "}",
    ]
