"""ClassAd text in the old syntax, which hooks and the schedd read. It loads without the bindings."""

import contextlib
import math

from ec2e.protocol.source import Expression, Scalar, Value


def quote(text: str) -> str:
    """A string literal that ends its line.

    The old syntax has one escape, for the quote. Any other backslash is itself, and so is one just
    before the line's last quote. Nothing can stand for a line break.
    """
    if "\n" in text or "\0" in text:
        raise ValueError(f"a ClassAd string cannot hold a line break or a NUL: {text[:80]!r}")
    return '"' + text.replace('"', '\\"') + '"'


def on_one_line(text: str) -> str:
    """The whole text, with a space for each character that `quote` cannot write."""
    return text.replace("\n", " ").replace("\r", " ").replace("\0", " ")


def saturated(number: int) -> int:
    """The nearest integer that a ClassAd can hold. Its parser cannot read the very lowest."""
    return max(1 - 2**63, min(number, 2**63 - 1))


def unparse(value: Value) -> str:
    """The right-hand side of `Name = value`."""
    match value:
        case None:
            return "undefined"
        case bool():
            return str(value).lower()
        case int():
            return str(saturated(int(value)))
        case float():
            return repr(value) if math.isfinite(value) else f'real("{value}")'
        case Expression():
            return value.text
    return quote(value)


def literal(source: str) -> Scalar | None:
    """Reads back what `unparse` wrote. None for anything else."""
    if source.startswith('"'):
        return source[1:-1].replace('\\"', '"')
    if source in ("true", "false"):
        return source == "true"
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(source)
    return None
