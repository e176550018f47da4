"""EC2's quotas on vCPUs. In each region there is one for each market and each group of families."""

import re
from typing import NamedTuple

from ec2e.protocol.fleet import Market

STANDARD = "standard"
# By the letters that a type's name starts with. Any other type is standard.
_FAMILIES = {
    "dl": "DL",
    "f": "F",
    "g": "G and VT",
    "gr": "G and VT",
    "hpc": "HPC",
    "inf": "Inf",
    "p": "P",
    "trn": "Trn",
    "u": "high memory",
    "vt": "G and VT",
    "x": "X",
}
# The codes in Service Quotas, for on-demand and for spot, which not every family has.
_CODES = {
    STANDARD: ("L-1216C47A", "L-34B43A08"),
    "DL": ("L-6E869C2A", "L-85EED4F7"),
    "F": ("L-74FC7D96", "L-88CF9481"),
    "G and VT": ("L-DB2E81BA", "L-3819A6DF"),
    "HPC": ("L-F7808C92", ""),
    "Inf": ("L-1945791B", "L-B5D1601B"),
    "P": ("L-417A185B", "L-7212CCBC"),
    "Trn": ("L-2C3B7624", "L-6B0D517C"),
    "high memory": ("L-43DA4232", ""),
    "X": ("L-7295265B", "L-E3A00192"),
}


class Quota(NamedTuple):
    region: str
    market: Market
    family: str

    @property
    def code(self) -> str:
        return _CODES[self.family][self.market is Market.SPOT]

    def __str__(self) -> str:
        return f"{self.market.value} vCPUs of {self.family} types in {self.region} ({self.code})"


def quota_of(region: str, market: Market, type_name: str) -> Quota:
    letters = re.split("[^a-z]", type_name, maxsplit=1)[0]
    return Quota(region, market, _FAMILIES.get(letters, STANDARD))
