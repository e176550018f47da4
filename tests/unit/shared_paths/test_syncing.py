"""Changes are on disk before they count as delivered."""

import io
import os

import pytest

from ec2e.protocol.shared_paths import MakeDirectory
from ec2e.protocol.work import SharedPaths
from ec2e.shared_paths import change_set
from ec2e.shared_paths.home.applying import Applier
from ec2e.shared_paths.home.receipts import Mark


@pytest.mark.parametrize("made_before", [0, 1, 2])
def test_a_resumed_delivery_syncs_what_the_killed_one_made(tmp_path, monkeypatch, made_before):
    parents = [tmp_path / name for name in "ab"]
    for number, parent in enumerate(parents):
        (parent / "new" if number < made_before else parent).mkdir(parents=True)
    changes = [MakeDirectory(os.fsencode(parent / "new"), 0o755) for parent in parents]
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.readlink(f"/proc/self/fd/{fd}")))
    shared = SharedPaths((str(tmp_path),), (), "root", "/nonexistent")
    applier = Applier(shared, "attempt", Mark(change=made_before), lambda mark: None)
    applier.apply(io.BytesIO(b"".join(change_set.encode(changes))))
    assert synced == set(map(str, parents))
