"""The schedd's, shadow's and starter's knobs that govern jobs, and which of them apply on EC2.

A `*` stands for any text. A test compares this table with docs/pool.md.
"""

import fnmatch
import re
from collections.abc import Iterator, Mapping

from ec2e.condor import config as condor_config

APPLY = (
    *("MAX_JOBS_RUNNING", "JOB_START_COUNT", "JOB_START_DELAY", "START_VANILLA_UNIVERSE"),
    *("*_LIMIT", "CONCURRENCY_LIMIT_DEFAULT*", "LIMIT_DIRECTORY_ACCESS"),
    *("MAX_TRANSFER_INPUT_MB", "MAX_TRANSFER_OUTPUT_MB", "SYSTEM_PERIODIC_*"),
    *("MAX_JOBS_PER_OWNER", "MAX_JOBS_PER_SUBMISSION", "MAX_JOBS_SUBMITTED"),
    *("SUBMIT_REQUIREMENT_*", "JOB_TRANSFORM_*", "JOB_DEFAULT_*"),
    *("EVENT_LOG*", "DEFAULT_USERLOG_FORMAT_OPTIONS", "ULOG_EXECUTE_EVENT_ATTRS"),
    *(
        "HISTORY",
        "PER_JOB_HISTORY_DIR",
        "JOB_EPOCH_HISTORY*",
        "MAX_EPOCH_HISTORY_*",
        "SYSTEM_JOB_MACHINE_ATTRS*",
    ),
    *("MAIL", "SENDMAIL", "MAIL_FROM", "EMAIL_DOMAIN", "EMAIL_SIGNATURE", "STARTER_SETS_HOME_ENV"),
)
_IMAGE = "Set it in the image's HTCondor configuration"
_STARTD = "Use SYSTEM_PERIODIC_HOLD or EC2E_MAX_RUNTIME"
# Each knob that does not apply on EC2, with what to do about it.
DO_NOT_APPLY = {
    "USER_JOB_WRAPPER": "Set EC2E_JOB_WRAPPER",
    **dict.fromkeys(("STARTER_JOB_ENVIRONMENT", "JOB_INHERITS_STARTER_ENVIRONMENT"), _IMAGE),
    **dict.fromkeys(("JOB_RENICE_INCREMENT", "STARTER_NUM_THREADS_ENV_VARS"), _IMAGE),
    **dict.fromkeys(
        (
            "STARTER_RLIMIT_AS",
            "MOUNT_UNDER_SCRATCH",
            "NAMED_CHROOT",
            "NO_JOB_NETWORKING",
            "*_HOOK_PREPARE_JOB*",
        ),
        "Do it in EC2E_JOB_WRAPPER",
    ),
    **dict.fromkeys(
        ("SINGULARITY_JOB", "SINGULARITY_IMAGE_EXPR", "SINGULARITY_BIND_EXPR", "SINGULARITY_EXTRA_ARGUMENTS"),
        "Have the route set ContainerImage, or put the options in EC2E_APPTAINER",
    ),
    "DOCKER_VOLUMES": "Use EC2E_SHARED_PATHS",
    "START": "Use EC2E_ALLOW",
    **dict.fromkeys(("PREEMPT", "SUSPEND", "WANT_HOLD", "MAXJOBRETIREMENTTIME"), _STARTD),
    "MODIFY_REQUEST_EXPR_*": "Have the route edit the requests",
    "CGROUP_MEMORY_LIMIT_POLICY": "EC2E always enforces a stated request_memory",
    **dict.fromkeys(("GROUP_NAMES", "PREEMPTION_REQUIREMENTS"), "Use EC2E's own limits and budgets"),
    "CURB_MATCHMAKING": "Use EC2E_MAX_JOBS",
    **dict.fromkeys(
        ("MAX_CONCURRENT_UPLOADS", "MAX_CONCURRENT_DOWNLOADS", "FILE_TRANSFER_DISK_LOAD_THROTTLE"),
        "EC2E runs up to 32 transfers in each direction",
    ),
    "SYSTEM_ON_VACATE_COOL_DOWN": "Use EC2E_MAX_ATTEMPTS",
    "SHADOW_*_HOOK_KEYWORD": "A job on EC2 has no shadow",
    "ENABLE_USERLOG_LOCKING": "EC2E appends each event in one write, with no lock",
}
# The schedd's live counts change with every start, and so cannot be part of a job's admission.
LIVE_COUNTS = re.compile(r"\b(SCHEDD\.\w+|OWNER\.Jobs\w+)", re.I)
_SET = re.compile(r"^([\w.]+) (?:=|@=)", re.M)


def start_rule(config: Mapping[str, str]) -> str:
    return " ".join(
        (config.get("SCHEDD.START_VANILLA_UNIVERSE") or config.get("START_VANILLA_UNIVERSE", "")).split()
    )


def warnings(config: Mapping[str, str]) -> Iterator[str]:
    """About the knobs that the site's files change. Raises Fault if HTCondor's tool fails."""
    for name in _SET.findall(condor_config.run_tool("condor_config_val", "-summary").stdout):
        plain = name.upper().rpartition(".")[2]
        advice = next((why for knob, why in DO_NOT_APPLY.items() if fnmatch.fnmatchcase(plain, knob)), "")
        if advice and config.get(name.upper()):
            yield f"{name} does not apply to jobs on EC2. {advice}."
    if found := LIVE_COUNTS.search(start_rule(config)):
        yield f"START_VANILLA_UNIVERSE does not apply to jobs on EC2: it reads {found[0]}. Use EC2E_MAX_JOBS."
