"""One line of results."""

from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        digits = 0 if isinstance(self.value, int) or self.value >= 100 else 1 if self.value >= 10 else 3
        line = f"  {self.what:46}{self.value:8,.{digits}f} {self.unit}"
        if self.at_least is not None:
            return f"{line:63} >= {self.at_least:<5g} {'met' if self.value >= self.at_least else 'MISSED'}"
        if self.at_most is not None:
            return f"{line:63} <= {self.at_most:<5g} {'met' if self.value <= self.at_most else 'MISSED'}"
        return line.rstrip()
