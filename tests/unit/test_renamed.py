"""Every public name of the first release still imports, and takes the arguments that it took."""

import ast
import importlib
import importlib.util
import inspect
import tarfile

import pytest

from ec2e.broker.records import JobHistory, Records
from ec2e.protocol.failures import Cause, Failure
from ec2e.renamed import PARAMETERS
from tests.first_release.source import ARCHIVE

RUN_ON_IMPORT = ("ec2e.cli.__main__", "ec2e.emulator.cloud.__main__")


def released_modules():
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            if member.name.startswith("src/") and member.name.endswith(".py"):
                name = member.name.removeprefix("src/").removesuffix(".py").removesuffix("/__init__")
                yield name.replace("/", "."), archive.extractfile(member).read()


SOURCES = dict(released_modules())


def public(body, kind):
    return [n for n in body if isinstance(n, kind) and (not n.name.startswith("_") or n.name == "__init__")]


def assert_takes_the_same_arguments(released, function):
    if not inspect.isfunction(function):
        return  # A property and a command of the CLI are not called with arguments.
    renamed = PARAMETERS.get(function.__module__.removeprefix("ec2e."), {}).get(function.__qualname__)
    new_name = dict([renamed]) if renamed else {}
    positional = [new_name.get(a.arg, a.arg) for a in (*released.args.posonlyargs, *released.args.args)]
    keywords = {a.arg: a.arg for a in released.args.kwonlyargs}
    signature = inspect.signature(function)
    assert list(signature.parameters)[: len(positional)] == positional, function.__qualname__
    signature.bind(*positional, **keywords)
    signature.bind(*positional[: len(positional) - len(released.args.defaults)], **keywords)


def assert_has_the_same_fields(released, struct):
    notes = [node for node in released.body if isinstance(node, ast.AnnAssign)]
    fields = [node.target.id for node in notes if "ClassVar" not in ast.unparse(node.annotation)]
    if fields:
        today = list(struct.__struct_fields__)
        inherited = today.index(fields[0])
        assert today[inherited : inherited + len(fields)] == fields, released.name
        assert len(today) - len(struct.__struct_defaults__) <= inherited + len(fields), released.name


@pytest.mark.parametrize("name", sorted(set(SOURCES) - set(RUN_ON_IMPORT)))
def test_a_released_module_keeps_its_functions_classes_methods_and_fields(name):
    module, body = importlib.import_module(name), ast.parse(SOURCES[name]).body
    for function in public(body, ast.FunctionDef):
        assert_takes_the_same_arguments(function, getattr(module, function.name))
    for released in public(body, ast.ClassDef):
        kind = getattr(module, released.name)
        if hasattr(kind, "__struct_fields__"):
            assert_has_the_same_fields(released, kind)
        for method in public(released.body, ast.FunctionDef):
            assert_takes_the_same_arguments(method, inspect.getattr_static(kind, method.name))


@pytest.mark.parametrize("name", RUN_ON_IMPORT)
def test_a_released_program_is_still_there(name):
    assert name in SOURCES and importlib.util.find_spec(name)


def test_old_names_of_methods_and_parameters_reach_todays_code():
    from ec2e.broker.retries import hopeless

    from ec2e.broker.records import Past

    records = Records()
    records.set_past("1.0", past=Past(faults=2))
    assert records.past("1.0") == records.pasts["1.0"] == records.history("1.0") == JobHistory(faults=2)
    failed = Past(failed_starts=1, digest="old", start_failure=Failure(Cause.INTERNAL, "a test"))
    assert hopeless(past=failed, digest="new", route=None) is None
