"""What a job may ask for that EC2E does not give. Each check raises Fault, naming the submit command."""

import re

from ec2e.condor.expressions import Ad, words
from ec2e.protocol.failures import Cause, fault
from ec2e.settings import Route

MAX_AD_MB = 16
VANILLA = 5

_TOKENS = "tokens are not sent to instances"
_KEYS = "jobs run in the site's AWS account, and cannot bring keys of their own"
_LATER = "an instance would be paid for while the job waits"
_LOCAL = "only a local slot provides it"

# Attribute: its submit command, and why not. docs/submit-commands.md is checked against this.
COMMANDS = {
    "OAuthServicesNeeded": ("use_oauth_services", _TOKENS),
    "ScitokensFile": ("scitokens_file", _TOKENS),
    "SendCredential": ("send_credential", _TOKENS),
    "EC2AccessKeyId": ("aws_access_key_id_file", _KEYS),
    "EC2SecretAccessKey": ("aws_secret_access_key_file", _KEYS),
    "AmazonAccessKey": ("+AmazonAccessKey", _KEYS),
    "AmazonSecretKey": ("+AmazonSecretKey", _KEYS),
    "CronMinute": ("cron_minute", _LATER),
    "CronHour": ("cron_hour", _LATER),
    "CronDayOfMonth": ("cron_day_of_month", _LATER),
    "CronMonth": ("cron_month", _LATER),
    "CronDayOfWeek": ("cron_day_of_week", _LATER),
    "DeferralTime": ("deferral_time", _LATER),
    "NextJobStartDelay": ("next_job_start_delay", _LATER),
    "WantIOProxy": ("want_io_proxy", "chirp cannot reach the submit host from an instance"),
    "ConcurrencyLimits": ("concurrency_limits", "the negotiator, which counts them, never sees EC2 jobs"),
    "InteractiveJob": ("condor_submit -interactive", "instances accept no connection"),
    "ContainerServiceNames": ("container_service_names", "instances accept no connection"),
    "CheckpointDestination": ("checkpoint_destination", "checkpoints are kept in EC2E's own bucket"),
    "SuccessCheckpointExitBySignal": ("+SuccessCheckpointExitBySignal", "use checkpoint_exit_code"),
    "WantCheckpointSignal": ("+WantCheckpointSignal", "use checkpoint_exit_code"),
    "RunAsOwner": ("run_as_owner", "a job runs under an account of the instance"),
    "RemoteIwd": ("remote_initialdir", "a job runs in its sandbox"),
    "EncryptExecuteDirectory": ("encrypt_execute_directory", _LOCAL),
    "SkipIfDataflow": ("skip_if_dataflow", _LOCAL),
    "ManifestDesired": ("manifest", _LOCAL),
    "StackSize": ("stack_size", _LOCAL),
    "JobStarterLog": ("starter_log", _LOCAL),
    "ToolDaemonCmd": ("tool_daemon_cmd", _LOCAL),
    "PreCmd": ("+PreCmd", _LOCAL),
    "PostCmd": ("+PostCmd", _LOCAL),
    "WantParallelScheduling": ("+WantParallelScheduling", _LOCAL),
}
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9.+-]*)://")


def _refuse(command: str, why: str) -> Exception:
    return fault(Cause.UNSUPPORTED, f"{command} is not supported: {why}")


def check_commands(job: Ad, route: Route) -> None:
    if job.size > MAX_AD_MB * 2**20:
        raise fault(
            Cause.UNSUPPORTED, f"its ad is {job.size / 2**20:.1f} MB, and the limit is {MAX_AD_MB} MB"
        )
    if job.integer("JobUniverse") != VANILLA:
        raise _refuse("its universe", "only vanilla, container and docker jobs run on EC2")
    for attribute, (command, why) in COMMANDS.items():
        if job.source(attribute) not in ("undefined", "false", '""'):
            raise _refuse(command, why)
    for attribute, command in (("HoldKillSig", "hold_kill_sig"), ("RemoveKillSig", "remove_kill_sig")):
        if job.has(attribute) and job.text(attribute) != job.text("KillSig", "SIGTERM"):
            raise _refuse(command, "a job is always stopped with its kill_sig")
    if job.text("DockerNetworkType", "host") != "host":
        raise _refuse("docker_network_type", "a container shares the instance's network")
    if (region := job.text("EC2Region", route.region)).lower() != route.region:
        raise _refuse(f'+EC2Region = "{region}"', f"route {route.name} runs in {route.region}")
    # IF_NEEDED is the default, so it does not show that the job can do without the shared file system.
    if route.overflow and job.text("ShouldTransferFiles").upper() != "YES":
        raise fault(Cause.UNSUPPORTED, f"route {route.name} takes only should_transfer_files = YES")


def own_plugins(job: Ad) -> dict[str, str]:
    """transfer_plugins, as URL scheme to path."""
    entries = [entry.partition("=") for entry in job.text("TransferPlugins").split(";")]
    return {
        scheme.lower(): path.strip()
        for schemes, equals, path in entries
        for scheme in schemes.replace(",", " ").split()
        if equals
    }


def input_lists(job: Ad) -> list[str]:
    """The attributes that list the job's input files. Common files travel like any other."""
    # The second name is the one that HTCondor used at first.
    catalogs = words(f"{job.text('CommonInputCatalogs')} {job.text('_x_common_input_catalogs')}")
    names = ("TransferInput", "PublicInputFiles", "CommonInputFiles", *(f"_x_catalog_{c}" for c in catalogs))
    return [name for name in dict.fromkeys(names) if job.has(name)]


def check_urls(job: Ad, slot_schemes: str) -> None:
    """A local pool leaves such a job idle for ever."""
    inputs = ",".join(map(job.text, input_lists(job)))
    remapped = [remap.partition("=")[2] for remap in job.text("TransferOutputRemaps").split(";")]
    places = (
        (Cause.INPUT, inputs.split(",") if "://" in inputs else []),
        (Cause.OUTPUT, [job.text("OutputDestination"), *remapped]),
    )
    for cause, urls in places:
        for url in map(str.strip, urls):
            if found := _SCHEME.match(url):
                # Before a plus is the name of a credential.
                scheme = found[1].lower().rpartition("+")[2]
                known = {*slot_schemes.lower().replace(",", " ").split(), *own_plugins(job)}
                if scheme not in known:
                    # A query or a user part may hold a secret.
                    shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
                    raise fault(
                        cause, f"{shown}: no transfer plugin for {scheme}, only {', '.join(sorted(known))}"
                    )
