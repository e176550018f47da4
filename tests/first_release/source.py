"""The first release's own code. It is kept as an archive, so the tests need no git history:

git archive 2eb5ea8 src hooks ami router_config | xz -9e > tests/first_release/source.tar.xz
"""

import contextlib
import lzma
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ARCHIVE = Path(__file__).parent / "source.tar.xz"
SAMPLES = Path(__file__).parent / "samples"


@contextlib.contextmanager
def first_release():
    """Yields its `ec2e` directory, which every account can read."""
    archive = lzma.decompress(ARCHIVE.read_bytes())
    with tempfile.TemporaryDirectory(prefix="ec2e-release-", dir="/tmp") as name:
        top = Path(name)
        top.chmod(0o755)
        subprocess.run(
            ["tar", "-x", "--no-same-permissions", "-C", top], input=archive, umask=0o022, check=True
        )
        # Without this line, which the manual gives for old images, a 25.x startd idles for 300 s at first.
        with (top / "hooks" / "50-ec2e-worker.conf").open("a") as worker:
            worker.write("UPDATE_INTERVAL = 1\n")
        assert _imported_from(top / "src").is_relative_to(top), "PYTHONPATH does not hide the installed EC2E"
        yield top / "src" / "ec2e"


def _imported_from(directory):
    command = [sys.executable, "-P", "-c", "import ec2e; print(ec2e.__file__)"]
    return Path(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(directory)}, text=True))
