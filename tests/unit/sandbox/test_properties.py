import os
import random
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from ec2e.protocol.failures import Cause, Fault
from ec2e.protocol.manifest import BLOCK_BYTES
from ec2e.sandbox import remaps
from tests.unit.sandbox.rig import NAMES, OWNER, Rig, give, mode

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)

names = (
    (
        st.binary(min_size=1, max_size=12)
        | st.sampled_from([b"a\nb", b"\xff", b" ", b"-rf", b"a,b", b"x" * 255])
    )
    .filter(lambda name: b"/" not in name and b"\0" not in name and name not in (b".", b".."))
    .map(os.fsdecode)
)
around_a_block = st.integers(BLOCK_BYTES - 1, BLOCK_BYTES + 1).map(
    lambda size: random.Random(size).randbytes(size)
)
files = st.tuples(st.integers(0, 0o777).map(0o400.__or__), st.binary(max_size=200) | around_a_block)
trees = st.dictionaries(
    names,
    st.recursive(files, lambda inner: st.dictionaries(names, inner, max_size=3), max_leaves=4),
    max_size=4,
)


def plant(top, tree):
    top.mkdir()
    give(top, OWNER)
    for name, content in tree.items():
        if isinstance(content, dict):
            plant(top / name, content)
        else:
            (top / name).write_bytes(content[1])
            give(top / name, OWNER).chmod(content[0])


def read(top):
    return {
        path.name: read(path) if path.is_dir() else (mode(path), path.read_bytes()) for path in top.iterdir()
    }


def fresh_rig(helper, name):
    Path(name).chmod(0o755)
    return Rig(helper, Path(name))


@seeded
@given(tree=trees)
def test_any_tree_goes_there_and_back_unchanged(helper, tree):
    with tempfile.TemporaryDirectory() as name:
        rig = fresh_rig(helper, name)
        plant(rig.iwd / "in", tree)
        job = rig.job(inputs=("in",), outputs=("in",), remaps="in=out").start()
        assert read(job.scratch / "in") == tree
        assert job.finish().failure is None
        assert read(rig.iwd) == {"in": tree, "out": tree}


@seeded
@given(tree=trees, where=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
def test_a_damaged_result_arrives_whole_or_not_at_all(helper, tree, where, flip):
    with tempfile.TemporaryDirectory() as name:
        rig = fresh_rig(helper, name)
        plant(rig.iwd / "in", tree)
        job = rig.job(inputs=("in",), outputs=("in",), remaps="in=out").start().upload()
        body = bytearray(rig.store.objects[NAMES.result(job.attempt)])
        at = int(where * len(body))
        if flip % 2:
            body[at] ^= flip
        else:
            del body[at:]
        rig.store.objects[NAMES.result(job.attempt)] = bytes(body)
        try:
            job.collect()
        except Fault as error:
            assert error.failure.cause is Cause.BAD_RESULT
            assert read(rig.iwd) == {"in": tree}
        else:
            assert read(rig.iwd) == {"in": tree, "out": tree}


words = st.text("ab=; /é", min_size=1).map(str.strip).filter(bool)


@seeded
@given(st.dictionaries(words, words))
def test_any_remap_can_be_written_with_escapes(rules):
    escaped = [(name.replace("=", r"\="), target.replace(";", r"\;")) for name, target in rules.items()]
    assert remaps.parse(";\n".join(f" {name} = {target} " for name, target in escaped)) == rules
