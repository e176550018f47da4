import contextlib
import os

import pytest

from ec2e.emulator import network
from ec2e.emulator.installation import NO_AWS_FILES
from tests.pool import schedd_driver
from tests.pool.rig import Rig

# These start first, so that no long file is left to run alone at the end.
LONGEST_FIRST = """
    upgrade submit_host_faults aws_faults institution commands install_path shared_rig shared_paths schedd
    cut_off_rig
    site_records restores kept_outputs inside_jobs bad_ads site_rules policies parity fleet instance_faults
    blame long_queue site_configuration emulator_privacy try admin queue_library storms failing_disks
    instance_disk spine site checkpoints parity_tools bill credentials
""".split()  # noqa: SIM905


def _shares_rig(node):
    return getattr(node.module, "SHARES_RIG", False)


def _group(item):
    if _shares_rig(item) == "cut-off":
        return "cut_off_rig"
    return "shared_rig" if _shares_rig(item) else item.path.stem.removeprefix("test_")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `--dist loadgroup`, the tests of one rig go to one worker."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    ranks = {group: rank for rank, group in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(_group(item), len(ranks)))


@pytest.fixture(autouse=True, scope="session")
def _no_real_account():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {**NO_AWS_FILES, "AWS_EC2_METADATA_DISABLED": "true"}.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def _shared_rig():
    with Rig() as started:
        yield started


@pytest.fixture(scope="session")
def _cut_off_rig():
    with contextlib.ExitStack() as stack:
        with network.only_loopback():
            started = stack.enter_context(Rig(faults=["cut-off"]))
        yield started
        with network.beside(started.pool.daemons.process.pid):  # tests/iam calls its cloud as it ends
            stack.close()


@pytest.fixture(scope="module")
def rig(request):
    """One for the whole file. Its CONFIG, if it has one, is read last; its RIG holds other options.

    Files that have neither, and whose tests mind no earlier job or instance, may set SHARES_RIG. If that
    is "cut-off", the rig has that fault, and is in a network of its own with the file's tests.
    """
    if _shares_rig(request) == "cut-off":
        shared = request.getfixturevalue("_cut_off_rig")
        with network.beside(shared.pool.daemons.process.pid):
            yield shared
        return
    if _shares_rig(request):
        yield request.getfixturevalue("_shared_rig")
        return
    with Rig(getattr(request.module, "CONFIG", ""), **getattr(request.module, "RIG", {})) as started:
        yield started


@pytest.fixture
def start_rig():
    """Starts a rig for this test alone, with Rig's arguments."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Rig(*arguments, **options))


@pytest.fixture(scope="module", params=["library", pytest.param("condor_qedit", marks=pytest.mark.slow)])
def driver(request):
    with schedd_driver.start(with_library=request.param == "library") as started:
        yield started


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [("daemons' logs", running.logs(lines=40)) for running in Rig.running]
    return report
