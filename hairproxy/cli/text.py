"""Text for a terminal."""


def printable(text: str) -> str:
    """A token's user or a worker's message may hold line breaks, and orders to a terminal."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
