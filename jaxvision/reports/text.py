"""Keeps users' text as text on a terminal."""


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Spells out control characters, so that a file name or a label cannot drive the terminal."""
    return "".join(c if c.isprintable() or (keep_lines and c == "\n") else ascii(c)[1:-1] for c in text)
