"""The first release's own code, from the repository's history."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "2eb5ea8"
PROJECT = Path(__file__).parents[2]
SAMPLES = Path(__file__).parent / "samples"


@contextlib.contextmanager
def first_release():
    """Yields its `ec2e` directory, which every account can read."""
    git = ["git", "-c", "safe.directory=*", "-C", PROJECT]
    archive = subprocess.run(
        [*git, "archive", COMMIT, "src", "hooks", "ami", "router_config"], capture_output=True
    )
    assert archive.returncode == 0, (
        f"these tests need the first release, commit {COMMIT}, in the history. Use a full clone, "
        f"or run git fetch --unshallow. git said: {archive.stderr.decode(errors='replace').strip()}"
    )
    with tempfile.TemporaryDirectory(prefix="ec2e-release-", dir="/tmp") as name:
        top = Path(name)
        top.chmod(0o755)
        subprocess.run(
            ["tar", "-x", "--no-same-permissions", "-C", top], input=archive.stdout, umask=0o022, check=True
        )
        # Without this line, which the manual gives for old images, a 25.x startd idles for 300 s at first.
        with (top / "hooks" / "50-ec2e-worker.conf").open("a") as worker:
            worker.write("UPDATE_INTERVAL = 1\n")
        assert _imported_from(top / "src").is_relative_to(top), "PYTHONPATH does not hide the installed EC2E"
        yield top / "src" / "ec2e"


def _imported_from(directory):
    command = [sys.executable, "-P", "-c", "import ec2e; print(ec2e.__file__)"]
    return Path(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(directory)}, text=True))
