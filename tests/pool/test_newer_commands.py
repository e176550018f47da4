"""The submit commands of HTCondor 24 and 25, given as the attributes that they set, so 23.9 runs them."""

from ec2e.condor import releases
from tests.unit.condor.test_newer_releases import FROM_A_LIST, transform
from tests.waiting import wait_for

# 128 is HTCondor's own default since 25.2.
CONFIG = "JOB_DEFAULT_REQUESTMEMORY = 128\nMAIL = $(LOCAL_DIR)/mailer\nSENDMAIL =\n"
RIG = {"users": 3}
# It stays for as long as it is over its limit, so no look at its memory can come too late.
USES_300_MB = """exec /usr/bin/python3 -c '
import os, re, time
data = b"x" * 300_000_000
memory = re.search(r"^Memory = (\\d+)", open(os.environ["_CONDOR_MACHINE_AD"]).read(), re.M)
time.sleep(600 if int(memory[1]) < 300 else 0)'"""


def attributes(**sources):
    return "".join(f"+{name} = {source}\n" for name, source in sources.items())


def test_a_job_over_its_memory_runs_again_with_each_larger_request_and_is_held_after_the_last(rig):
    enough, short = (
        rig.submit(attributes(**transform(*FROM_A_LIST), RetryRequestMemory=requests), script=USES_300_MB)
        for requests in ("{200, 1024}", "{200, 250}")
    )
    ad = enough.finished(120)
    assert (ad["RequestMemory"], ad["NumJobStarts"], ad["ExitCode"]) == (1024, 3, 0)
    assert "JOB_HELD" not in enough.event_names()
    ad = short.held(120)
    assert (ad["RequestMemory"], ad["NumJobStarts"], ad["HoldReasonCode"]) == (250, 3, 34)
    short.run("condor_rm")


def test_a_job_over_its_disk_runs_again_with_more(rig):
    retry = attributes(**transform("SET RequestDisk 2097152", request="RequestDisk", subcode=104))
    script = 'grep -q "^Disk = 2097152" $_CONDOR_MACHINE_AD || { fallocate -l 1100M big; sleep 600; }'
    ad = rig.submit(f"request_disk = 1GB\n{retry}", script=script).finished(120)
    assert (ad["RequestDisk"], ad["NumJobStarts"]) == (2097152, 2)


def test_a_job_with_the_default_request_is_not_limited_to_it(rig):
    ad = rig.submit(script=USES_300_MB).finished()
    assert (ad["RequestMemory"], ad["ExitCode"]) == (128, 0)


def test_common_files_arrive_and_results_go_to_the_output_directory(rig):
    common = attributes(CommonInputFiles='"a"', CommonInputCatalogs='"x"', _x_catalog_x='"b"')
    job = rig.submit(
        f'{common}+OutputDirectory = "results"',
        script="cat a b >result",
        files={"a": "1", "b": "2", "result": "precious"},
    )
    job.finished()
    assert (job.read("results/result"), job.read("result")) == ("12", "precious")


def test_mail_for_the_start_is_sent_then_and_not_at_the_end(rig):
    box = rig.directory()
    mailer = rig.pool.directory / "mailer"
    mailer.write_text(f"#!/bin/sh\ncat >>{box}/all\n")
    mailer.chmod(0o755)
    jobs = []
    for when in (4, 2):  # The second job's mail, for its end, comes after any for the first.
        jobs.append(rig.submit(f"+JobNotification = {when}", script="true"))
        jobs[-1].finished()
    wait_for(lambda: (box / "all").exists() and "exited normally" in (box / "all").read_text(), "the mail")
    text = (box / "all").read_text()
    assert [text.count(f"Condor job {job.id}\n") for job in jobs] == [1, 1]
    assert text.index("has started on i-") < text.index(f"Condor job {jobs[1].id}\n")


def test_a_jobs_files_belong_to_the_generic_account_that_the_schedd_gave_its_user(rig):
    """A schedd before 25.6 ignores the knob."""
    newcomer, generic = rig.users[1:]
    rig.reconfigure(f"AP_GENERIC_OS_USERS = {generic.name}")
    wait_for(
        lambda: generic.name in rig.run("condor_config_val -schedd AP_GENERIC_OS_USERS", check=False).stdout
    )
    directory = rig.directory({"job.sh": "#!/bin/sh\necho made >made\n"}, newcomer)
    directory.chmod(0o777)
    text = "executable = job.sh\nlog =\noutput =\nerror =\nshould_transfer_files = YES"
    rig.submit(text, user=newcomer, directory=directory).finished()
    has_generic = releases.of(rig.run("condor_version").stdout) >= releases.HAS_GENERIC_ACCOUNTS
    assert (directory / "made").stat().st_uid == (generic if has_generic else newcomer).uid
