"""Breaks the ledger down for `ec2e cost`."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from ec2e.broker.records.costs import Bill, Spend
from ec2e.protocol.charges import Amount, Amounts, Charge, added
from ec2e.protocol.commands import AskCost, CostRow, Costs
from ec2e.protocol.structs import replace
from ec2e.settings.projects import Project, present_name

# The fields of a CostRow that only the bills know, each with its name in a Bill.
_OF_BILL = {"job": "job", "instance": "instance", "type": "instance_type", "market": "market"}
ITEMISED = frozenset(_OF_BILL)
_ROUNDING = 1e-11  # dollars


class Viewer(Struct, frozen=True):
    """Who asks, and what the projects are called now."""

    user: str | None  # None for an admin
    projects: dict[str, Project] = {}

    def leads(self, project: str) -> bool:
        return project in self.projects and self.user in self.projects[project].leads

    @property
    def sole_payer(self) -> str | None:
        """The user, if they may see nobody else's spend."""
        return None if any(map(self.leads, self.projects)) else self.user

    def sees(self, spend: Spend) -> bool:
        payer = spend.cause.owner if spend.cause else spend.owner
        return self.user in (None, payer) or self.leads(present_name(self.projects, spend.project))


class _Totals:
    """Sums amounts by a heading, the values of the fields that come from bills, and the kind if asked."""

    def __init__(self, detail: Sequence[str]) -> None:
        self._by_kind = "kind" in detail
        self.fields = [field for field in _OF_BILL if field in detail]
        # There may be a sum for every job of a year, so the figures are in arrays.
        self._places: dict[tuple[Any, ...], int] = {}  # by heading, kind and values
        self._dollars, self._hours, self._quantities = array("d"), array("d"), array("d")

    def add(self, heading: CostRow, values: tuple[str, ...], amounts: Amounts) -> None:
        for charge, (dollars, quantity) in amounts.items():
            key = (heading, charge if self._by_kind else "", *values)
            place = self._places.setdefault(key, len(self._places))
            if place == len(self._dollars):
                for column in (self._dollars, self._hours, self._quantities):
                    column.append(0.0)
            self._dollars[place] += dollars
            self._hours[place] += quantity if charge == Charge.INSTANCE else 0.0
            self._quantities[place] += quantity

    def take_rows(self) -> list[CostRow]:
        """Each sum is dropped as its row is made."""
        rows = []
        while self._places:
            (heading, kind, *values), _ = self._places.popitem()
            of_bill: dict[str, Any] = dict(zip(self.fields, values, strict=True))
            d, h, q = self._dollars.pop(), self._hours.pop(), self._quantities.pop() if kind else 0.0
            rows.append(replace(heading, dollars=d, hours=h, quantity=q, kind=kind, **of_bill))
        return rows[::-1]


class _Unbilled:
    """What no bill has yet explained of a ledger's row. It is compact, since a year has very many rows."""

    __slots__ = ("_charges", "_figures", "heading")

    def __init__(self, heading: CostRow, amounts: Amounts) -> None:
        self.heading, self._charges = heading, tuple(amounts)
        self._figures = array("d", [figure for amount in amounts.values() for figure in amount])

    def subtract(self, amounts: Amounts) -> None:
        for charge, (dollars, quantity) in amounts.items():
            if charge in self._charges:
                place = 2 * self._charges.index(charge)
                self._figures[place] -= dollars
                self._figures[place + 1] -= quantity

    def amounts(self) -> Amounts:
        rests = zip(self._charges, map(Amount, self._figures[::2], self._figures[1::2]), strict=True)
        return {charge: rest for charge, rest in rests if max(rest) > _ROUNDING * 100}


def report(question: AskCost, viewer: Viewer, ledger: Sequence[Spend], bills: Iterable[Bill]) -> Costs:
    """Gives the rows that the viewer may see. `ledger` has only the days asked for."""
    totals = _Totals(question.detail)
    seen = ((row, _heading(row, question, viewer)) for row in ledger if viewer.sees(row))
    if totals.fields:
        _itemise(seen, bills, totals)
    else:
        for row, heading in seen:
            totals.add(heading, (), _amounts(row))
    rows = totals.take_rows()
    if viewer.user is None:
        return Costs(tuple(rows))
    return Costs(tuple(row for row in rows if row.owner), tuple(row for row in rows if not row.owner))


def _heading(spend: Spend, question: AskCost, viewer: Viewer) -> CostRow:
    """Gives a row with what the ledger knows of the fields that are asked for, and no figures."""
    return CostRow(
        "" if "day" in question.summed_over else spend.day,
        "" if "route" in question.summed_over else spend.route,
        spend.owner,
        spend.group,
        0.0,
        project=present_name(viewer.projects, spend.project) if "project" in question.detail else "",
        cause=spend.cause if "cause" in question.detail else None,
    )


def _amounts(spend: Spend) -> Amounts:
    """Release 0.1.0 booked only instance time, and not its hours."""
    rest = spend.dollars - sum(amount.dollars for amount in spend.amounts.values())
    return added(spend.amounts, {Charge.INSTANCE: Amount(rest)}) if rest > _ROUNDING else spend.amounts


def _itemise(ledger: Iterable[tuple[Spend, CostRow]], bills: Iterable[Bill], totals: _Totals) -> None:
    """Adds the bills' rows, and then what is left of the ledger's, so that every breakdown has one total."""
    headings: dict[CostRow, CostRow] = {}  # most rows share one
    left = {row.key: _Unbilled(headings.setdefault(each, each), _amounts(row)) for row, each in ledger}
    names = [_OF_BILL[field] for field in totals.fields]
    for bill in bills:
        values = tuple([getattr(bill, name) for name in names])
        for spend in bill.rows:
            if unbilled := left.get(spend.key):
                totals.add(unbilled.heading, values, spend.amounts)
                unbilled.subtract(spend.amounts)
    for unbilled in left.values():
        totals.add(unbilled.heading, ("",) * len(names), unbilled.amounts())
