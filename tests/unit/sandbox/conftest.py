import tempfile
from pathlib import Path

import pytest

from ec2e.sandbox.helper import Helper
from tests.unit.sandbox.rig import Rig


@pytest.fixture(scope="session")
def helper():
    helper = Helper()
    yield helper
    helper.close()


@pytest.fixture
def top():
    """Unlike tmp_path, other accounts can reach it."""
    with tempfile.TemporaryDirectory(prefix="ec2e-sandbox-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def rig(helper, top):
    return Rig(helper, top)
