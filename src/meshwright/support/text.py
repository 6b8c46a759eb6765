"""Text that others chose, such as a model's names, a log's lines and a file's contents."""


def printable(text: str) -> str:
    """An escape code or a change of direction in it is shown, not obeyed."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
