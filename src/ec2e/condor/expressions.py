"""Reading and evaluating ClassAds whose owners may have put anything in them."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import classad2
import htcondor2  # noqa: F401 (importing it adds HTCondor's functions, like countMatches, to the language)

from ec2e.condor.ads import saturated
from ec2e.protocol.failures import Cause, Failure, one_line
from ec2e.protocol.numerals import plain
from ec2e.protocol.source import Expression, Value

Tree = Any  # classad2.ExprTree

_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|=\?=|&&|\|\||.', re.S)
# It has no backslash, and outside its strings nothing that could end a value or begin a comment.
_SIMPLE_LINE = re.compile(r"""\w+ = (?>(?:[^"\\;'\[\]/]++|/(?![/*])|"[^"\\]*+")*)""", re.ASCII)
_STRING_OR_EXPONENT = re.compile(r'"(?:\\.|[^"\\])*"|(?<![\w.])(\d+(?:\.\d+)?E[+-]\d\d)\b')
_NAME = re.compile(r"[a-z_]\w*")


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Tree:
    """An expression in the old syntax, as configuration and submit files have it. Raises ValueError."""
    # Only a quote is escaped there; the bindings read the new syntax.
    escaped = re.sub(r'\\(?!"(?!\s*$))', r"\\\\", text.strip() or "undefined")
    try:
        # Without the brackets, the bindings would take "a; b = 1" for "a".
        classad2.ExprTree(f"({escaped})")
        return classad2.ExprTree(escaped)
    except Exception:  # Each release of the bindings raises a class of its own.
        raise ValueError(f"{text} is not a ClassAd expression") from None


def split(text: str, separators: Iterable[str]) -> list[str]:
    """Splits at the separators that are outside strings and brackets."""
    parts: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if depth == 0 and token in separators:
            parts.append([])
        else:
            parts[-1].append(token)
    return ["".join(part).strip() for part in parts]


def words(text: str) -> list[str]:
    """The items of one of HTCondor's lists, which commas or white space separate."""
    return text.replace(",", " ").split()


def clauses(text: str) -> list[str]:
    """The expressions that must all be true for this one to be."""
    found, pending = [], [text.strip()]
    while pending:
        clause = pending.pop()
        if len(split(clause, ("||", "?"))) == 1 and len(parts := split(clause, ("&&",))) > 1:
            pending += reversed(parts)
        elif clause.startswith("(") and split(clause, (")",))[1:] == [""]:
            pending.append(clause[1:-1].strip())
        else:
            found.append(clause)
    return found


def _without_exponents(source: str) -> str:
    """HTCondor writes 0.00001 as 1E-05."""
    return _STRING_OR_EXPONENT.sub(lambda found: plain(float(found[1])) if found[1] else found[0], source)


def is_number(value: object) -> bool:
    # Undefined and Error are members of an IntEnum.
    return type(value) in (bool, int, float) and math.isfinite(value)  # type: ignore[arg-type]


def is_true(value: object) -> bool:
    return is_number(value) and bool(value)


class Ad:
    """A ClassAd. A value that is missing, in error or of the wrong type reads as the default.

    So does one that cannot be used at all, but it is noted in `unusable`, and the job is held for it.
    """

    def __init__(self, classad: Any) -> None:
        self._classad = classad
        self.unusable: dict[str, str] = {}  # attribute to why
        self.on_read: Callable[[str], None] | None = None
        try:
            text: str = classad.printOld()
        except UnicodeDecodeError as error:
            text = error.object.decode(errors="replace")
        self.size = len(text)
        pairs = [line.partition(" = ") for line in text.split("\n") if line]
        self._sources = {name.lower(): source for name, _, source in pairs}

    @classmethod
    def of(cls, sources: Mapping[str, str]) -> "Ad":
        classad = classad2.ClassAd()
        for name, source in sources.items():
            classad[name] = parse(source)
        return cls(classad)

    @classmethod
    def parsed(cls, lines: Iterable[bytes]) -> "Ad | None":
        """From "Name = value" in the old syntax. None if one cannot be read.

        In 23.9 the bindings' own reader of that syntax leaks every ad, so simple lines are read together
        in the new one. Any other is read alone, or its value could end early and go on to set Owner.
        """
        simple: list[str] = []
        others: list[str] = []
        try:
            for line in map(bytes.decode, lines):
                (simple if _SIMPLE_LINE.fullmatch(line) else others).append(line)
            classad = classad2.ClassAd(f"[{';'.join(simple)}]")
            for name, _, source in (line.partition(" = ") for line in others):
                classad[name] = parse.__wrapped__(source)
        except Exception:  # Each release of the bindings raises a class of its own.
            return None
        return cls(classad) if len(classad) == len(simple) + len(others) else None

    def exact_text(self) -> bytes:
        """Gives lines from which `parsed` makes the same ad; empty if the ad cannot be written so."""
        try:
            text: str = self._classad.printOld()
        except UnicodeDecodeError:
            return b""
        return text.rstrip("\n").encode() if text.count("\n") == len(self._classad) else b""

    @classmethod
    def holding(cls, ads: Mapping[str, "Ad"]) -> "Ad":
        """An ad whose attributes are these ads."""
        classad = classad2.ClassAd()
        for name, ad in ads.items():
            classad[name] = ad._classad
        return cls(classad)

    def sources(self) -> dict[str, str]:
        """Each attribute's text in the old syntax, by its name as the ad spells it."""
        return {name: self.source(name) for name in self._classad}

    def source(self, name: str) -> str:
        """An attribute that was cleared has the text `undefined`, so a missing one has it too."""
        return self._sources.get(name.lower(), "undefined")

    def has(self, name: str) -> bool:
        return self.source(name) != "undefined"

    def value(self, name: str, target: "Ad | None" = None) -> Any:
        if self.on_read:
            self.on_read(name)
        if not self.has(name) or name in self.unusable:
            return None
        try:
            found = self._classad[name]
            if isinstance(found, classad2.ExprTree):
                return found.eval(self._classad, target._classad if target else None)
        except (KeyError, ValueError, OverflowError, RuntimeError):
            return None
        except Exception:  # For a list with text that is not UTF-8, the bindings raise SystemError.
            self.unusable[name] = "it cannot be read"
            return None
        return found

    def discard(self, name: str, why: str) -> None:
        """Makes sure that nothing evaluates the attribute, even through another."""
        self.unusable.setdefault(name, why)
        self._classad[name] = None

    def complaint(self) -> Failure | None:
        """Names the first attribute that was found to be unusable, if any was."""
        for name, why in self.unusable.items():
            return Failure(Cause.UNSUPPORTED, one_line(f"its {name} is {self.source(name)[:200]}, and {why}"))
        return None

    def evaluate(self, tree: Tree, target: "Ad | None" = None) -> Any:
        try:
            return tree.eval(self._classad, target._classad if target else None)
        except Exception:  # It has no Python value: it is not UTF-8, say.
            return None

    def text(self, name: str, default: str = "") -> str:
        value = self.value(name)
        return value if isinstance(value, str) else default

    def number(self, name: str) -> float:
        value = self.value(name)
        return float(value) if is_number(value) else 0.0

    def optional_integer(self, name: str) -> int | None:
        value = self.value(name)
        return int(value) if is_number(value) and abs(value) < 2**63 else None

    def integer(self, name: str) -> int:
        return self.optional_integer(name) or 0

    def tally(self, name: str) -> float:
        """A count, a date or a running total, which the broker does sums with."""
        figure = self.number(name)
        if abs(figure) < 2**53:
            return figure
        self.unusable[name] = "that is too large to count with"
        return 0.0

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.value(name)
        return bool(value) if is_number(value) else default

    def failing_clause(self, source: str, target: "Ad | None" = None) -> str:
        """The first clause of an expression that is not true."""
        for clause in clauses(source):
            with contextlib.suppress(ValueError):
                if not is_true(self.evaluate(parse(clause), target)):
                    return _without_exponents(clause)
        return _without_exponents(source)

    def reachable(self, source: str) -> dict[str, str]:
        """Every word that an expression leads to through this ad, in lower case, with its text here."""
        found: dict[str, str] = {}
        pending = [source]
        while pending:
            for name in _NAME.findall(pending.pop().lower()):
                if name not in found:
                    found[name] = self.source(name)
                    pending.append(found[name])
        return found

    @contextlib.contextmanager
    def overlaid(self, values: Mapping[str, Value]) -> Iterator[None]:
        """Evaluates as if the ad had these values."""
        sources = self._sources
        before = {name: self._classad.lookup(name) if self.has(name) else None for name in values}
        self._sources = sources | {name.lower(): "overlaid" for name in values}
        try:
            for name, value in values.items():
                self._classad[name] = _native(value)
            yield
        finally:
            self._sources = sources
            for name, tree in before.items():
                self._classad[name] = tree


def _native(value: Value) -> Any:
    if isinstance(value, Expression):
        return parse(value.text)
    return saturated(value) if type(value) is int else value
