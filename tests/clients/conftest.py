import psutil
import pytest

from tests.pool.conftest import _no_real_account, pytest_runtest_makereport, rig

__all__ = ["_no_real_account", "pytest_runtest_makereport", "rig"]


@pytest.fixture(autouse=True, scope="package")
def _only_loopback():
    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    assert up == ["lo"], "start these tests with tests/clients/run, which takes the network away"
