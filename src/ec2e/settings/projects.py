"""Projects: who may charge jobs to each, and its budgets."""

import re

from msgspec import Struct


class Project(Struct, frozen=True):
    name: str
    members: tuple[str, ...]  # users, and Unix groups with % in front
    monthly_budget: float | None
    lifetime_budget: float | None

    def knob(self, name: str) -> str:
        return knob_prefix(self.name) + name


def knob_prefix(project: str) -> str:
    """Grants have names like NSF-2401.7, and a knob's name can hold neither a hyphen nor a dot."""
    return f"EC2E_PROJECT_{re.sub('[.-]', '_', project)}_"
