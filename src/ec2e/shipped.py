"""Where the files that ship beside the code are."""

from pathlib import Path

_DATA = Path(__file__).parent / "data"

ROUTER_CONFIG = (_DATA / "router_config").resolve()
HOOKS = (_DATA / "hooks").resolve()
AMI = (_DATA / "ami").resolve()
