import pytest

from tests.unit.sandbox.rig import open_directory
from tests.unit.shared_paths.rig import Instance, Site


@pytest.fixture(scope="package")
def instance():
    """A process can have one FUSE mount, so the tests share it."""
    with open_directory() as top:
        started = Instance(top)
        yield started
        started.side.close()


@pytest.fixture
def site(instance):
    with open_directory() as top:
        started = Site(instance, top)
        yield started
        started.close()
