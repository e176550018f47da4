import os
import subprocess

from ec2e.emulator.host import EmulatorHost


def test_cleaning_up_spares_files_that_are_linked_or_mounted_in_the_hosts_directory(tmp_path):
    (tmp_path / "precious").touch(0o400)
    with EmulatorHost() as host:
        (host.directory / "link").symlink_to(tmp_path)
        if os.geteuid() == 0:
            subprocess.run(
                [*host.enter(), "mount", "--bind", tmp_path, host.make_directory("in")], check=True
            )
    assert (tmp_path / "precious").stat().st_mode & 0o777 == 0o400
    assert not host.directory.exists()


def test_the_user_can_write_in_the_callers_closed_directory_and_no_ownership_changes(tmp_path):
    with EmulatorHost(shared=[tmp_path]) as host:
        subprocess.run([*host.enter(host.users[0], tmp_path), "touch", "made"], check=True)
        assert host.users[0].uid != 0
    assert {path.stat().st_uid for path in (tmp_path, tmp_path / "made")} == {os.geteuid()}
