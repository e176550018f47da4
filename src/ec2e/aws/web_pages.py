"""Tells a proxy's or a firewall's web page from an answer of AWS's."""

import html
import re
from typing import Any

from botocore.exceptions import BotoCoreError

_MARKUP = re.compile(rb"<\s*(!doctype\s+html|html|head|body|title|h1)\b", re.I)
_HEADING = re.compile(rb"<(title|h1)\b[^>]*>([^<]+)", re.I)
_LONGEST_HEADING = 80


class WebPage(BotoCoreError):  # type: ignore[misc]
    fmt = "HTTP {status} with a web page{heading}"


def refuse(response_dict: dict[str, Any], **_: object) -> None:
    """A hook for botocore, which would quote the page as AWS's message, or take it for an empty success."""
    body, headers = response_dict["body"], response_dict["headers"]
    if "x-amz-request-id" in headers or "x-amzn-requestid" in headers or not isinstance(body, bytes):
        return
    if _MARKUP.search(body[:1024]) and body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        found = _HEADING.search(body)
        words = " ".join(html.unescape(found[2].decode(errors="replace")).split()) if found else ""
        heading = f' headed "{words[:_LONGEST_HEADING]}"' if words else ""
        raise WebPage(status=response_dict["status_code"], heading=heading)
