"""Users' text, made fit for a terminal."""

import unicodedata


def printable(text: str, keep: str = "") -> str:
    """`text` with its control characters spelled out, apart from those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def width(text: str) -> int:
    """The terminal cells that `text` takes: two for a wide character, none for an accent."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(1 + (unicodedata.east_asian_width(c) in ("W", "F")) for c in spacing)
