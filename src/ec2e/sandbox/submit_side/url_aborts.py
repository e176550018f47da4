"""Aborts an upload at a host that a job has named.

The call is made as the job's owner, who could make it anyway. The broker's own account may reach more.
"""

import errno
import http.client
import ssl
import urllib.error
import urllib.request

from msgspec import Struct

from ec2e.as_user.pipes import Pipes
from ec2e.protocol import s3_urls
from ec2e.protocol.failures import fault

_SECONDS = 30


class AbortAtHost(Struct, frozen=True, tag=True):
    """A worker has no environment, so it is told of the proxies and the certificates to trust."""

    url: str
    signed: str  # a credential, which an error's text may quote
    proxies: dict[str, str]
    trusted: str | None

    def run(self, pipes: Pipes) -> None:
        try:
            opener = urllib.request.build_opener(  # It follows no redirect of a DELETE.
                urllib.request.ProxyHandler(self.proxies),
                urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.trusted)),
            )
            opener.open(urllib.request.Request(self.signed, method="DELETE"), timeout=_SECONDS).close()
            return
        except urllib.error.HTTPError as refusal:
            refusal.close()
            if refusal.code == 404:  # The upload is over, or its bucket is gone.
                return
            why = f"the server answered {refusal.code}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            why = f"its host cannot be reached ({type(getattr(error, 'reason', error)).__name__})"
        raise fault(*s3_urls.blame(self.url, True, why), errno.EPROTO)
