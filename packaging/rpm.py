"""The packages for EL9.

EL9 has python3.11 but not EC2E's libraries for it, and HTCondor's own bindings are for its Python 3.9.
So these packages carry their wheels, in an environment in /opt/ec2e, and declare each as bundled.
"""

import importlib.metadata
import shutil
import string
import subprocess
import sys
from pathlib import Path

import contents
from contents import COMMON, PRIVATE_PYTHON, SUBMIT, WORKER, place

SITE_PACKAGES = "/opt/ec2e/lib/python3.11/site-packages"
_GLIBC_MINORS = range(17, 35)  # of the wheels that EL9's glibc 2.34 can load


class _Spec(string.Template):
    delimiter = "@"


def build(work: Path, version: str, release: int, arch: str, bindings: str) -> list[Path]:
    root = work / "root"
    wheels = _add_wheels(place(root, SITE_PACKAGES), arch, bindings)
    place(root, "/opt/ec2e/pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    place(root, PRIVATE_PYTHON).symlink_to("/usr/bin/python3.11")
    contents.stage_common(root, PRIVATE_PYTHON, SITE_PACKAGES)
    contents.stage_submit(root, PRIVATE_PYTHON)
    contents.set_modes(root)
    scripts = {
        file.stem.replace("-", "_"): contents.script(file.stem, SITE_PACKAGES).replace("%", "%%")
        for file in (contents.HERE / "scripts").glob("*.sh")
    }
    spec = _Spec((contents.HERE / "condor-ec2e.spec.in").read_text()).substitute(
        scripts,
        version=version,
        release=release,
        root=root,
        bindings=bindings,
        bundled="\n".join(f"Provides: bundled(python3.11dist({w.name})) = {w.version}" for w in wheels),
        common_summary=contents.SUMMARIES[COMMON],
        submit_summary=contents.SUMMARIES[SUBMIT],
        worker_summary=contents.SUMMARIES[WORKER],
    )
    (work / "spec").write_text(spec)
    command = ["rpmbuild", "--quiet", "-bb", f"--target={arch}", f"--define=_topdir {work}", work / "spec"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return sorted(work.glob("RPMS/*/*.rpm"))


def _add_wheels(target: Path, arch: str, bindings: str) -> list[importlib.metadata.Distribution]:
    platforms = [f"manylinux2014_{arch}", *(f"manylinux_2_{minor}_{arch}" for minor in _GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={target}"]
    command += ["--only-binary=:all:", "--python-version=3.11", *(f"--platform={name}" for name in platforms)]
    subprocess.run([*command, *contents.requirements(), f"htcondor=={bindings}"], check=True)
    shutil.rmtree(target / "bin")  # their #! lines name the Python of this build
    return sorted(importlib.metadata.distributions(path=[str(target)]), key=lambda wheel: wheel.name)
