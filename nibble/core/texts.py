"""Reads a text file that a user gave, such as a dataset, a log or a settings file."""

import gzip
import io
import json
import zlib
from pathlib import Path

from nibble.core.errors import DatasetError


def read_text(path: Path) -> str:
    """Returns the text of a Unicode file, which may be gzipped, with Unix line ends.

    Raises `DatasetError` if the file cannot be read or decoded.
    """
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # UTF-8, unless a byte order mark says UTF-16 or UTF-32
    except (OSError, EOFError, zlib.error) as error:
        raise DatasetError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DatasetError(f"line {line} of {path.name} is not UTF-8; save the file as UTF-8") from None
    return io.StringIO(text, newline=None).read()
