"""Released names that have changed, and the import hook that keeps the old ones working."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Each old module's new name. Both are below `ec2e`. An old module may have become the package of its new one.
MODULES = {
    "agent.room": "agent.allocation",
    "agent.switchboard": "agent.hook_socket",
    "broker.answers": "broker.commands.answers",
    "broker.attempts": "broker.fleet.attempts",
    "broker.billing": "broker.fleet.billing",
    "broker.bulletin": "broker.jobs.wait_publisher",
    "broker.claims": "broker.jobs.claims",
    "broker.dispatch": "broker.jobs.dispatch",
    "broker.endings": "broker.jobs.endings",
    "broker.figures": "broker.schedd.ad_attributes",
    "broker.fleet": "broker.fleet.assembly",
    "broker.instances": "broker.fleet.instances",
    "broker.journal": "broker.schedd.event_writer",
    "broker.launches": "broker.fleet.launches",
    "broker.link": "broker.schedd.link",
    "broker.plan.menu": "broker.plan.type_options",
    "broker.reasons": "broker.jobs.wait_reasons",
    "broker.retries": "broker.jobs.retries",
    "broker.routes": "broker.fleet.routes",
    "broker.server": "broker.commands.server",
    "broker.shadow": "broker.jobs.shadow",
    "broker.status_queue": "broker.fleet.status_queue",
    "broker.survey": "broker.fleet.survey",
    "broker.sweeper": "broker.storage.sweeper",
    "broker.transfers": "broker.storage.transfers",
    "broker.turnover": "broker.fleet.completion_rate",
    "broker.turnstile": "broker.storage.transfer_limiter",
    "condor.admission": "condor.job_ad.admission",
    "condor.arguments": "condor.job_ad.arguments",
    "condor.child": "condor.schedd.child",
    "condor.connection": "condor.schedd.connection",
    "condor.describe": "condor.job_ad.describe",
    "condor.journal": "condor.schedd.queue_log",
    "condor.mirror": "condor.schedd.mirror",
    "condor.need": "condor.job_ad.need",
    "condor.policy": "condor.job_ad.policy",
    "condor.queue": "condor.schedd.queue",
    "condor.reader": "condor.job_ad.reader",
    "condor.requests": "condor.schedd.requests",
    "condor.schedd": "condor.schedd.client",
    "condor.slot": "condor.job_ad.slot",
    "condor.unsupported": "condor.job_ad.unsupported",
    "emulator.keeper": "emulator.process_tree",
    "sandbox.account_tasks": "sandbox.instance_side.account_tasks",
    "sandbox.archive": "sandbox.format.archive",
    "sandbox.cache": "sandbox.instance_side.cache",
    "sandbox.channel": "sandbox.file_helper.channel",
    "sandbox.delivery": "sandbox.submit_side.delivery",
    "sandbox.errors": "sandbox.format.errors",
    "sandbox.helper": "sandbox.file_helper.helper",
    "sandbox.instance": "sandbox.instance_side.instance",
    "sandbox.landing": "sandbox.format.file_writer",
    "sandbox.linux": "sandbox.file_helper.linux",
    "sandbox.listing": "sandbox.format.listing",
    "sandbox.locks": "sandbox.file_helper.locks",
    "sandbox.owner_tasks": "sandbox.submit_side.owner_tasks",
    "sandbox.parallel": "sandbox.format.parallel",
    "sandbox.plugins": "sandbox.instance_side.plugins",
    "sandbox.remaps": "sandbox.format.remaps",
    "sandbox.rules": "sandbox.format.rules",
    "sandbox.shared": "sandbox.submit_side.shared_inputs",
    "sandbox.submit": "sandbox.submit_side.submit",
    "sandbox.zygote": "sandbox.file_helper.zygote",
}
# By a module's present name: each old name that it had, and its new one. That is a name in the same module,
# or a dotted path below `ec2e`.
NAMES: dict[str, dict[str, str]] = {
    "admin.check": {"Report": "CheckReport"},
    "admin.setup": {"Plan": "SetupPlan"},
    "agent.accounts": {"Account": "JobAccount"},
    "agent.actions": {
        "Acknowledge": "DeleteFromInbox",
        "Hardware": "FoundHardware",
        "Receive": "ReadInbox",
        "Run": "RunJob",
        "Send": "SendReport",
        "Step": "AttemptStep",
        "Terminated": "ToldToStop",
    },
    "agent.attempt": {"Attempt": "TakenAttempt"},
    "agent.hook_socket": {"Call": "HookCall", "Switchboard": "HookSocket"},
    "agent.job": {"Job": "JobRunner", "SHARED_DIRECTORIES": "agent.leftovers.SHARED_DIRECTORIES"},
    "agent.performer": {"Performer": "AgentPerformer"},
    "agent.process": {"Host": "InstanceFacts"},
    "agent.slots": {"Run": "JobStart"},
    "aws.ec2": {"Ec2": "Ec2Fleets"},
    "aws.errors": {"Refusal": "AwsRefusal"},
    "aws.metadata": {"Metadata": "MetadataClient"},
    "aws.session": {"Account": "AwsAccount"},
    "aws.sqs": {"Sqs": "SqsQueues"},
    "aws.survey": {"Survey": "RouteSurvey"},
    "broker.actions": {"Stage": "StageInput", "Survey": "ListInstances"},
    "broker.fleet.completion_rate": {"Turnover": "CompletionRate"},
    "broker.jobs.wait_publisher": {"Bulletin": "WaitPublisher"},
    "broker.plan.launches": {"Launches": "LaunchPlanner"},
    "broker.plan.type_options": {"Menu": "TypeOptions"},
    "broker.records": {"Past": "JobHistory"},
    "broker.schedd.event_writer": {"Journal": "EventWriter"},
    "broker.storage.transfer_limiter": {"Turnstile": "TransferLimiter"},
    "broker.storage.transfers": {"Transfer": "ActiveTransfer"},
    "broker.timings": {"TURNOVER": "SHORT_JOB"},
    "condor.job_ad.unsupported": {"check_urls": "condor.job_ad.urls.check_urls"},
    "condor.schedd.child": {"Server": "RequestServer"},
    "condor.schedd.connection": {"Refused": "ScheddRefused"},
    "condor.schedd.queue": {"Job": "QueuedJob"},
    "condor.schedd.queue_log": {"Journal": "QueueLog"},
    "emulator.cloud.instances": {"Instances": "EmulatedInstances"},
    "emulator.faults": {"Fault": "InjectedFault"},
    "emulator.host": {"Host": "EmulatorHost"},
    "emulator.process_tree": {"Kept": "ProcessTree"},
    "protocol.commands": {"Chunk": "TailChunk"},
    "protocol.fleet": {"Pool": "CapacityPool"},
    "sandbox.file_helper.zygote": {"Stop": "StopWorker"},
    "sandbox.format.archive": {"Reader": "ArchiveReader"},
    "sandbox.format.file_writer": {"Landing": "FileWriter"},
    "sandbox.instance_side.plugins": {"Transfer": "UrlTransfer"},
    "sandbox.submit_side.owner_tasks": {"Run": "RunProgram", "Survey": "InputSurvey"},
}
# By a module's present name, then a class in it: each old name of an attribute, and its new one.
ATTRIBUTES = {
    "broker.records": {
        "Records": {
            "journal": "owed_events",
            "past": "history",
            "pasts": "histories",
            "set_past": "set_history",
            "update_past": "update_history",
        }
    },
}
# By a module's present name, then a function or method in it: the old name of a parameter, and its new one.
PARAMETERS = {
    "broker.jobs.claims": {
        "Claims.__init__": ("journal", "event_writer"),
        "Claims.close": ("past", "history"),
        "Claims.fail": ("past", "history"),
    },
    "broker.jobs.retries": dict.fromkeys(["after_failure", "hopeless", "without_a_try"], ("past", "history")),
    "broker.jobs.shadow": {"Shadow.__init__": ("journal", "event_writer")},
    "broker.jobs.wait_publisher": {"WaitPublisher.__init__": ("journal", "event_writer")},
    "broker.plan.hosts": {"Hosts.__init__": ("menu", "types")},
    "broker.plan.launches": {"LaunchPlanner.__init__": ("menus", "types")},
    "broker.plan.retire": {"outgrown": ("menu", "types")},
    "broker.records": {"Records.set_history": ("past", "history")},
    "condor.schedd.mirror": {"Mirror.__init__": ("journal", "queue_log")},
}
_AFFECTED = {*MODULES, *NAMES, *ATTRIBUTES, *PARAMETERS}


def _became_package(module: str) -> bool:
    return MODULES.get(module, "").startswith(f"{module}.")


def _old_name(module: str, name: str) -> object:
    new = NAMES.get(module, {}).get(name)
    if new is None and _became_package(module) and not name.startswith("__"):
        # `from package import submodule` asks here first, and must not load the package's other modules.
        path = sys.modules[f"ec2e.{module}"].__path__
        if not PathFinder.find_spec(f"ec2e.{module}.{name}", path):
            new = f"{MODULES[module]}.{name}"
    if new is None:
        raise AttributeError(f"module 'ec2e.{module}' has no attribute {name!r}")
    home, _, name = new.rpartition(".")
    return getattr(importlib.import_module(f"ec2e.{home or module}"), name)


def _accepting(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if old in keywords:
            keywords[new] = keywords.pop(old)
        return function(*arguments, **keywords)

    return call


class _MovedModuleLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        new = MODULES[self.name.removeprefix("ec2e.")]
        sys.modules[self.name] = importlib.import_module(f"ec2e.{new}")


class _OldNamesLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        key = self.name.removeprefix("ec2e.")
        vars(module)["__getattr__"] = functools.partial(_old_name, key)
        super().exec_module(module)
        for kind, attributes in ATTRIBUTES.get(key, {}).items():
            for old, new in attributes.items():
                setattr(getattr(module, kind), old, property(operator.attrgetter(new)))
        for path, (old, new) in PARAMETERS.get(key, {}).items():
            kind, _, name = path.rpartition(".")
            owner = getattr(module, kind) if kind else module
            setattr(owner, name, _accepting(getattr(owner, name), old, new))


class OldNameFinder:
    """Old names exist only at run time, so mypy refuses them in the project's own code."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "ec2e" or module not in _AFFECTED:
            return None
        if module in MODULES and not _became_package(module):
            new = importlib.import_module(f"ec2e.{MODULES[module]}")
            return ModuleSpec(name, _MovedModuleLoader(name, str(new.__file__)), origin=new.__file__)
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _OldNamesLoader(name, spec.origin)
        return spec
