"""Leaves a job's large outputs in S3, where its owner's next job would have them uploaded.

The instance has put a second copy of each beside the result, named by its digest. Whoever downloads one
checks that digest, and all of this only saves time: without it the file is uploaded like any other.

The next job's file is still read and hashed on the submit host, so nothing stale is served.
"""

import logging
import re

from ec2e.protocol.failures import Fault
from ec2e.protocol.names import Names
from ec2e.protocol.ports import Store

log = logging.getLogger(__name__)

_DIGEST = re.compile(r"[0-9a-f]{64}")
_MAX_OBJECTS = 10_000


def adopt(store: Store, names: Names, attempt: str, owner: str, suffix: str = "") -> list[str]:
    """Copies those whose keys end in `suffix`, within S3. Gives their digests."""
    prefix, adopted = names.kept_outputs(attempt), []
    try:
        for key in store.keys(prefix)[:_MAX_OBJECTS]:
            name = key.removeprefix(prefix)
            if name.endswith(suffix) and _DIGEST.fullmatch(digest := name.removesuffix(suffix)):
                # An object that other jobs may be reading is never replaced.
                if not store.exists(shared := names.shared(owner, name)):
                    store.copy(key, shared)
                adopted.append(digest)
    except Fault as error:
        log.warning("attempt %s: its outputs were not kept in S3: %s", attempt, error.failure.detail)
    return adopted
