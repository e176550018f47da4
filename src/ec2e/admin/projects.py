"""Finds the members of projects that this host does not know."""

import grp
import pwd
from collections.abc import Iterator

from ec2e.settings import Settings


def warnings(settings: Settings) -> Iterator[str]:
    """A misspelt member would run jobs outside the project's budget."""
    for project in settings.projects.values():
        for member in project.members:
            is_group = member.startswith("%")
            try:
                (grp.getgrnam if is_group else pwd.getpwnam)(member.removeprefix("%"))
            except KeyError:
                kind, hint = ("Unix group", "") if is_group else ("user", " A Unix group needs % in front.")
                yield f"{project.knob('MEMBERS')} has {member}, and this host has no such {kind}.{hint}"
