"""The credentials that the broker's service has, for commands that act in its place."""

import os
import shlex
from collections.abc import Mapping

KNOB = "EC2E_BROKER_ENVIRONMENT"
FILE = "/etc/condor/ec2e.keys"
_CHOOSE_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_CONFIG_FILE",
    "AWS_PROFILE",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SHARED_CREDENTIALS_FILE",
)


def broker_environment(config: Mapping[str, str]) -> dict[str, str]:
    """The AWS variables that condor_master gives the broker. Raises ValueError for unbalanced quotes."""
    text = config.get(KNOB, "")
    words = shlex.split(text[1:-1]) if text.startswith('"') else text.split(";")
    pairs = (word.strip().partition("=") for word in words)
    return {name: value for name, _, value in pairs if name.startswith("AWS_")}


def adopt_brokers(config: Mapping[str, str]) -> bool:
    """Makes this process sign as the broker does. False if the configuration does not say how that is."""
    environment = broker_environment(config)
    stated = any(name in environment for name in _CHOOSE_CREDENTIALS)
    if stated:
        for name in _CHOOSE_CREDENTIALS:
            os.environ.pop(name, None)
    os.environ.update(environment)
    return stated
