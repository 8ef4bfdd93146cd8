"""Decode a text file strictly, so that no character is ever replaced."""

import bz2
import gzip
import lzma
import math
import re
import zlib
from compression import zstd
from io import SEEK_END
from pathlib import Path
from typing import Any

import charset_normalizer

from endorl.core.errors import UsageError
from endorl.core.memory import check_memory_limit

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
# UTF-16 and UTF-32 are chosen only by a byte order mark.
DEFAULT_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
UTF8_SEQUENCE = re.compile(rb"[\xc2-\xde][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# The bytes, the text and its copy for Polars are in memory together.
MEMORY_PER_BYTE = 4


def read_utf8_text(path: Path, encoding: str | None) -> tuple[bytes, str]:
    """Return a file's text in UTF-8 with Unix line endings, and the name of its own encoding.

    Args:
        path: The file, which may be compressed.
        encoding: Its encoding, or None for UTF-8, UTF-16 or Windows-1252.

    Raises:
        UsageError: If any byte is invalid in that encoding.
    """
    with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        byte_count = MEMORY_PER_BYTE * file.seek(0, SEEK_END)
        check_memory_limit(byte_count, f"Reading {path}", "Save it as Parquet, or export less.")
        file.seek(0)
        text, encoding = _decode_text(file.read(), encoding, path)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").encode(), encoding


def _decode_text(content: bytes, encoding: str | None, path: Path) -> tuple[str, str]:
    if encoding is not None:
        try:
            return content.decode(encoding), encoding
        except (LookupError, UnicodeError) as error:
            raise UsageError(f"Cannot read {path} with --encoding {encoding}: {error}.") from error
    # The library's plausibility score misjudges tables, whose symbols repeat in every row. With
    # an empty sample it has no effect, and the first encoding that is valid for all bytes wins.
    match = charset_normalizer.from_bytes(
        content,
        steps=1,
        chunk_size=0,
        threshold=math.inf,
        cp_isolation=DEFAULT_ENCODINGS,
        preemptive_behaviour=False,
        enable_fallback=False,
    ).best()
    if match is None or "\0" in str(match)[:2]:
        raise UsageError(
            f"{path} is not text in UTF-8, Windows-1252 or UTF-16 with a byte order mark. Name its "
            "--encoding, such as cp1250 or utf-16-le, or give a Parquet or Excel file its usual "
            "suffix."
        )
    if match.encoding == "cp1252" and UTF8_SEQUENCE.search(content):
        raise UsageError(
            f"{path} is not valid UTF-8, and has multibyte sequences that Windows-1252 would "
            "garble. Name its --encoding, or save it in one encoding throughout."
        )
    return str(match), match.encoding
