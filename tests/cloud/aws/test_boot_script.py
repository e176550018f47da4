"""The admin's own script for each instance, EC2E_BOOT_SCRIPT."""

import pytest

from ec2e.aws import boot_script
from ec2e.protocol.failures import Fault
from tests.cloud.aws.cloud import configured


def read_script(path):
    return boot_script.read(configured(BOOT_SCRIPT=str(path)).routes["main"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["#!/bin/bash\r\necho é\r\n", "echo é\n", "\n#!/bin/bash\necho é\n"])
def test_a_boot_script_is_the_same_however_it_was_saved(tmp_path, encoding, text):
    (tmp_path / "boot.sh").write_bytes(text.encode(encoding))
    assert read_script(tmp_path / "boot.sh").data.decode() == "#!/bin/bash\necho é\n"


def test_a_boot_script_that_is_missing_or_that_anyone_can_change_is_refused(tmp_path):
    with pytest.raises(Fault, match=r"EC2E_BOOT_SCRIPT = .*No such file"):
        read_script(tmp_path / "boot.sh")
    (tmp_path / "boot.sh").touch()
    (tmp_path / "boot.sh").chmod(0o666)
    with pytest.raises(Fault, match="every user can change it"):
        read_script(tmp_path / "boot.sh")
