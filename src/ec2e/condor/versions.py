"""Whether this host's HTCondor is newer than any that EC2E was tested with."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

NEWEST_TESTED = (25, 13)


def warnings(config: Mapping[str, str]) -> list[str]:
    """The installed version counts too: the schedd may be stopped, or not restarted since an upgrade."""
    stated = [config.get("CONDOR_VERSION", "")]
    with contextlib.suppress(OSError):
        address = Path(config.get("SCHEDD_ADDRESS_FILE", "")).read_text(errors="replace")
        stated += re.findall(r"\$CondorVersion: (\S+)", address)
    newest = max(tuple(map(int, re.findall(r"[0-9]+", version))) for version in stated)
    if newest[:2] <= NEWEST_TESTED:
        return []
    found, tested = (".".join(map(str, version)) for version in (newest, NEWEST_TESTED))
    return [
        f"The schedd is HTCondor {found}, newer than any that this EC2E was tested with ({tested}). "
        "A submit command that is new since then may be ignored on EC2: look for a newer EC2E."
    ]
