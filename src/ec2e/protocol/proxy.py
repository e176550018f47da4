"""The environment variables that lead programs through a proxy."""

from collections.abc import Mapping, Sequence

_NAMES = ("http_proxy", "https_proxy", "no_proxy")
_ALWAYS_DIRECT = ("localhost", "127.0.0.1", "169.254.169.254")


def variables(url: str, direct: Sequence[str]) -> dict[str, str]:
    """Some programs read only the names in lower case, and some only those in upper case."""
    values = zip(_NAMES, (url, url, ",".join((*_ALWAYS_DIRECT, *direct))), strict=True)
    return {spelt: value for name, value in values for spelt in (name, name.upper())} if url else {}


def among(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.lower() in _NAMES}
