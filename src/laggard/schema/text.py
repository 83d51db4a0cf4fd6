"""The one place where users' bytes become text."""

import io
from pathlib import Path

from charset_normalizer import from_bytes

from laggard.schema.errors import LaggardError

# Of those that fit, the lowest number wins. Latin-1 keeps the lines of a log that has a few damaged bytes.
_PREFERENCE = {"utf_8": 0, "cp1252": 1, "latin_1": 2, "utf_16": 3, "utf_16_le": 3, "utf_16_be": 3}
_SAMPLE_BYTES = 1 << 20
_MESS_THRESHOLD = 2
"""The library's default suits prose. Colour codes and progress bars score up to 2, and NUL bytes more."""


class NotText(LaggardError):
    pass


def as_text(raw: io.RawIOBase | io.BytesIO) -> io.TextIOWrapper:
    """Every line ends in "\\n". Raises NotText for binary data."""
    stream = io.BufferedReader(raw, _SAMPLE_BYTES)
    sample = memoryview(stream.peek())
    while sample and sample[-1] > 0x7F:  # The sample must not end inside a character.
        sample = sample[:-2]
    matches = from_bytes(
        bytes(sample),
        steps=1,
        threshold=_MESS_THRESHOLD,
        cp_isolation=[*_PREFERENCE],
        preemptive_behaviour=False,
    )
    if not matches:
        raise NotText("it is not text in UTF-8, UTF-16 or Windows-1252")
    encoding = min((match.encoding for match in matches), key=_PREFERENCE.__getitem__)
    return io.TextIOWrapper(stream, encoding.replace("utf_8", "utf_8_sig"), errors="replace")


def read_text(path: Path) -> str:
    try:
        with as_text(io.FileIO(path)) as text:
            return text.read()
    except NotText as error:
        raise NotText(f"{path}: {error}") from None
    except OSError as error:
        raise LaggardError(f"{path}: {error.strerror}") from None
