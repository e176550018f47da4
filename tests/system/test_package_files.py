"""What can be checked without installing: the debs under lintian, the rpms, and the man pages."""

import subprocess

import pytest

from ec2e.cli.main import COMMANDS


def shell(script, cwd):
    return subprocess.run(
        ["sh", "-ec", script], cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.fixture(scope="module")
def rpms(build):
    """With their files unpacked beside them."""
    directory = build("rpm", "--bindings", "25.0.14")
    shell("for rpm in *.rpm; do rpm2archive - <$rpm | tar -xz; done", directory)
    return directory


def test_lintian_finds_no_error_in_the_debs_but_that_they_have_no_licence(build):
    lines = shell("lintian --allow-root --fail-on none *.deb", build("deb")).splitlines()
    assert {line.split()[2] for line in lines if line.startswith("E:")} == {"no-copyright-file"}


def test_an_upgrade_of_the_rpm_keeps_the_admins_file(rpms):
    flags = shell("rpm -qp --queryformat '[%{FILEFLAGS:fflags} %{FILENAMES}\n]' condor-ec2e-[0-9]*", rpms)
    assert "cn /etc/condor/config.d/50-ec2e.conf" in flags.splitlines()


def test_the_rpms_declare_the_libraries_that_they_carry(rpms):
    provided = shell("rpm -qp --provides condor-ec2e-common-*", rpms)
    assert all(f"bundled(python3.11dist({name}))" in provided for name in ("boto3", "htcondor", "msgspec"))
    assert list(rpms.glob("opt/ec2e/lib/python3.11/site-packages/msgspec/*.cpython-311-*.so"))


def test_the_rpms_broker_runs_in_the_python_that_has_them(rpms):
    defaults = (rpms / "usr/share/condor/config.d/50-ec2e-defaults.conf").read_text()
    assert "EC2E_PYTHON = /opt/ec2e/bin/python3\n" in defaults
    assert str((rpms / "opt/ec2e/bin/python3").readlink()) == "/usr/bin/python3.11"


@pytest.mark.parametrize("tag", ["POSTIN", "POSTTRANS", "PREUN", "POSTUN"])
def test_the_rpms_scriptlets_parse(rpms, tag):
    assert shell(
        f"rpm -qp --queryformat '%|{tag}?{{%{{{tag}}}\n}}|' *.rpm >script; sh -n script; cat script", rpms
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_a_man_page_that_renders_without_a_warning(rpms, command):
    page = shell(f"man --warnings --local-file usr/share/man/man1/ec2e-{command}.1.gz 2>&1", rpms)
    assert page.startswith(f"EC2E-{command.upper()}(1)") and "--help" in page
