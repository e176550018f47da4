"""The instance metadata service, version 2."""

import http.client
import json
import time
import urllib.error
import urllib.request

from ec2e.protocol.failures import Cause, fault

_TIMEOUT = 2
_PAUSES = (0.2, 1.0)  # before each further try: the service throttles, and starts with the instance


class MetadataClient:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._token = ""

    def user_data(self) -> str:
        return self._get("user-data") or ""

    def instance_id(self) -> str:
        return self._require("meta-data/instance-id")

    def instance_type(self) -> str:
        return self._require("meta-data/instance-type")

    def spot_notice(self) -> str | None:
        """What EC2 is about to do to this instance, and when."""
        text = self._get("meta-data/spot/instance-action")
        return None if text is None else "{action} at {time}".format_map(json.loads(text))

    def rebalance_advised(self) -> bool:
        return self._get("meta-data/events/recommendations/rebalance") is not None

    def retrieve_iam_role_credentials(self) -> dict[str, str]:
        """For botocore, whose own fetcher would go through a proxy."""
        role = self._require("meta-data/iam/security-credentials/").strip()
        found = json.loads(self._require(f"meta-data/iam/security-credentials/{role}"))
        return {
            "role_name": role,
            "access_key": found["AccessKeyId"],
            "secret_key": found["SecretAccessKey"],
            "token": found["Token"],
            "expiry_time": found["Expiration"],
        }

    def _require(self, path: str) -> str:
        text = self._get(path)
        if text is None:
            raise fault(Cause.OUTAGE, f"the metadata service at {self._url} has no {path}")
        return text

    def _get(self, path: str) -> str | None:
        for pause in (0, *_PAUSES):
            time.sleep(pause)
            try:
                token = self._token = self._token or self._request(
                    "PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
                )
                return self._request("GET", path, {"X-aws-ec2-metadata-token": token})
            except (OSError, http.client.HTTPException) as error:
                if isinstance(error, urllib.error.HTTPError) and error.code == 404 and self._token:
                    return None
                self._token, problem = "", str(error)
        raise fault(Cause.OUTAGE, f"the metadata service at {self._url}, asked for {path}: {problem}")

    def _request(self, method: str, path: str, headers: dict[str, str]) -> str:
        request = urllib.request.Request(f"{self._url}/latest/{path}", headers=headers, method=method)
        with self._opener.open(request, timeout=_TIMEOUT) as response:
            return str(response.read(), "utf-8", "replace")
