#!/usr/bin/env python3
"""Builds the packages: `./dev packaging/build.py deb`, or `rpm --bindings 25.0.14`."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import click
import deb
import rpm

from ec2e import __version__

TOOLS = {"deb": ("dpkg-deb", "dpkg"), "rpm": ("rpmbuild", "rpm-build (on Debian, rpm)")}


@click.command()
@click.argument("kind", type=click.Choice(list(TOOLS)))
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="dist", show_default=True)
@click.option("--release", type=click.IntRange(1), default=1, help="The number after the version.")
@click.option("--arch", type=click.Choice(["x86_64", "aarch64"]), default="x86_64", help="For rpms only.")
@click.option("--bindings", metavar="VERSION", help="For rpms: the hosts' HTCondor, like 25.0.14.")
def main(kind: str, out: Path, release: int, arch: str, bindings: str | None) -> None:
    """Build the debs (Debian 13) or the rpms (EL9), for the submit host and for instances."""
    tool, package = TOOLS[kind]
    if not shutil.which(tool):
        raise click.ClickException(f"{tool} is not on the PATH: install {package}")
    if kind == "rpm" and not bindings:
        raise click.UsageError("rpms carry HTCondor's bindings, so give --bindings its version, like 25.0.14")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ec2e-build-") as work:
        try:
            if kind == "deb":
                built = deb.build(Path(work), f"{__version__}-{release}")
            else:
                built = rpm.build(Path(work), __version__, release, arch, bindings)
        except subprocess.CalledProcessError as error:
            raise click.ClickException(f"{error.cmd[0]} failed, with status {error.returncode}") from None
        for file in built:
            click.echo(shutil.copy(file, out))


if __name__ == "__main__":
    main()
