"""Values that an owner can give any attribute, and the attributes that EC2E reads."""

import re
from pathlib import Path

import ec2e.condor

# As bytes in a submit file. The schedd takes them all.
VALUES = [
    *(b"9223372036854775807", b"-9223372036854775807", b"-9223372036854775807 - 1", b"4294967296"),
    *(b"-1", b"0", b"3", b"0.5", b"1e308", b"-1e308", b"1e-320", b'real("nan")', b'real("-inf")'),
    *(b"true", b"false", b"undefined", b"error", b"1 / 0", b"random(0)", b"MY", b"TARGET.Cpus"),
    *(b'""', b'" "', b'","', b'"/"', b'"a\\"b"', b'"\'"', b'"="', b'"\xc2\xb2"', b'"x://"', b'"\x01\x7f\t"'),
    *(b'"$$("', b'"$$([)])"', b'"$$([{1}])"', b'"$$([1e308 * 10])"', b'"' + b"9" * 5000 + b'"'),
    *(b'"caf\xe9"', b'{"caf\xe9"}', b'{{"caf\xe9"}}', b'[a = "caf\xe9"]', b'split("caf\xe9 au lait")'),
    *(b"{}", b"{1, {2}}", b"[]", b"[a = [b = a]]", b'substr("\xc3\xa9", 1)', b'formatTime(0, "a%nb")'),
    *(b"absTime(9223372036854775807)", b'absTime("2020-01-01")', b"relTime(1e300)", b'eval("(")'),
    *(b"(" * 60 + b"1" + b")" * 60, b"{" * 60 + b"}" * 60, b"1" + b" + 1" * 900),
    b"true" + b" && true" * 900 + b" && false",
]
# A tenth of a second in one step. HTCondor 25.13 limits the number of steps, but not their length.
_SLOW = f'isError(regexp("^(a|aa)+$", "{"a" * 40}b"))'
# Its first term is a segmentation fault before 25.13. The rest take too long in any release.
CRASHES = " + ".join(["size(splitTime(9223372036854775807))", *[_SLOW] * 200])


def doubling(last, first=1):
    """Attributes of which the last takes 2**60 steps to evaluate."""
    chain = {"Link0": f"{first} + {_SLOW}"} | {f"Link{n}": f"Link{n - 1} + Link{n - 1}" for n in range(1, 60)}
    return chain | {last: "Link59 + Link59"}


def attributes():
    """Taken from the source, so that one which is newly read is newly tried."""
    text = "".join(path.read_text() for path in sorted(Path(ec2e.condor.__file__).parent.rglob("*.py")))
    read = re.findall(r'(?:job|strings|ad)\.\w+\("(\w+)"', text)
    built = [
        "In",
        "Out",
        "Err",
        "TransferIn",
        "TransferOut",
        "TransferInput",
        "CommonInputFiles",
        "KillSigTimeout",
    ]
    built += [
        "JobMaxVacateTime",
        "RequestCpus",
        "RequestGPUs",
        "WantCpus",
        "WantMemory",
        "MaxTransferInputMB",
    ]
    built += ["UserLog", "DAGManNodesLog", "JobStatusOnRelease", "TransformBody_RequestMemory", "DiskUsage"]
    policies = ("PeriodicHold", "PeriodicRemove", "PeriodicVacate", "OnExitHold")
    return sorted({*read, *built, *(name + end for name in policies for end in ("", "Reason", "SubCode"))})
