import pytest

from tests.unit.broker.plan.world import Jobs


@pytest.fixture
def jobs():
    return Jobs()
