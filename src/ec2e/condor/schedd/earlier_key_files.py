"""Finds the key files that jobs named while the queue's log was not being followed.

Such a job may have left the queue, so the history is searched too. That can take long, so HTCondor's tools do
it in the background.
"""

import json
import logging
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator

import classad2

from ec2e.condor.expressions import Ad
from ec2e.condor.job_ad import key_files
from ec2e.protocol.work import JobId

log = logging.getLogger(__name__)

_TEXTS = ("Owner", "User", "Iwd", *key_files.ATTRIBUTES)
_NAMING = " || ".join(f"{name} =!= undefined" for name in key_files.ATTRIBUTES)
_OPTIONS = ("-constraint", _NAMING, "-json", "-attributes", ",".join(("ClusterId", *_TEXTS)))
_RETRY_SECONDS = 300
_AD = re.compile(r"^\{$.*?^\}", re.M | re.S)


class _Search:
    def __init__(self, tool: tuple[str, ...]) -> None:
        self.tool = tool
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`ads` closes it)
        self.process = subprocess.Popen(
            [*tool, *_OPTIONS], stdin=subprocess.DEVNULL, stdout=self._output, stderr=subprocess.DEVNULL
        )

    def ads(self) -> Iterator[tuple[JobId, Ad]]:
        """Gives one for the jobs of a cluster that are alike. It has only text, so it is safe to evaluate."""
        with self._output as output:
            output.seek(0)
            text = output.read().decode(errors="replace")
        seen = set()
        for found in _AD.finditer(text):
            try:
                values = {name.lower(): value for name, value in json.loads(found[0]).items()}
            except (ValueError, RecursionError):
                continue
            job = f"{values.get('clusterid')}.0"
            texts = {name: value for name in _TEXTS if _is_text(value := values.get(name.lower()))}
            if (likeness := (job, *texts.items())) not in seen:
                seen.add(likeness)
                yield job, Ad(classad2.ClassAd(texts))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and not value.startswith("/Expr(")


class EarlierJobs:
    def __init__(self) -> None:
        self._search: _Search | None = None
        self._due: dict[tuple[str, ...], float] = {}  # when to run each tool
        self.search_again()

    def search_again(self) -> None:
        """The queue goes first, so that a job which leaves it meanwhile is found in the history."""
        self._due = {("condor_q", "-allusers"): 0.0, ("condor_history",): 0.0}

    def take(self) -> Iterator[tuple[JobId, Ad]]:
        """Gives the jobs that name a key file, as they are found. It does not wait."""
        if (search := self._search) and search.process.poll() is not None:
            self._search = None
            if search.process.returncode:  # as it does where no history is kept
                log.debug("%s failed to list the jobs that name key files", search.tool[0])
                self._due.setdefault(search.tool, time.monotonic() + _RETRY_SECONDS)
            yield from search.ads()
        tool = next((tool for tool, due in self._due.items() if due <= time.monotonic()), None)
        if tool and not self._search:
            try:
                self._search = _Search(tool)
                del self._due[tool]
            except OSError as error:
                log.warning("cannot search for the key files that earlier jobs named: %s", error)
                self._due[tool] = time.monotonic() + _RETRY_SECONDS
