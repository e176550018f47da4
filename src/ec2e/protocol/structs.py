"""msgspec's `replace`, in a form whose field names and types mypy checks."""

from typing import TYPE_CHECKING

__all__ = ["replace"]

if TYPE_CHECKING:
    # mypy takes a Struct for a dataclass, and checks the fields given to this function alone.
    from dataclasses import replace
else:
    from msgspec.structs import replace
