"""Random operations have the same outcomes, and leave the same tree, through EC2E as in a plain directory."""

import os
import shutil
from pathlib import Path

import pytest

from tests.unit.sandbox.rig import OWNER, give, shell
from tests.unit.shared_paths.random_operations import describe

SEEDS = range(int(os.environ.get("EC2E_TEST_SEEDS", "6")))


def snapshot(top):
    def content(path):
        return path.readlink() if path.is_symlink() else None if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(top)): (describe(path), content(path)) for path in top.rglob("*")}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_operations_come_to_the_same(site, seed):
    program = shutil.copy(Path(__file__).with_name("random_operations.py"), site.top)
    plain = site.top / "plain"
    plain.mkdir()
    give(plain, OWNER)

    def operations(stage, count):
        return f"/usr/bin/python3 -IS {program} {seed}-{stage} {count}"

    for directory in (plain, site.share):
        shell(OWNER, directory, operations("before", 80))
    run = site.start()
    assert run.shell(operations("first", 120)) == shell(OWNER, plain, operations("first", 120))
    run.checkpoint()
    assert run.shell(operations("second", 60)) == shell(OWNER, plain, operations("second", 60))
    run.finish()
    assert snapshot(site.share) == snapshot(plain)
    assert snapshot(plain)
