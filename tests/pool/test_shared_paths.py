"""Jobs with shared paths meet spot notices, holds, faults, containers and other owners."""

import base64
import errno
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.pool.rig import COMPLETED, HELD, SHARE_ALL, routes
from tests.waiting import wait_for

CONFIG = f"""{SHARE_ALL}{routes("spill")}
EC2E_BROKER_ID = test
EC2E_INSTANCE_TYPES = m7i.xlarge
EC2E_MARKET = spot
EC2E_HEARTBEAT_TIMEOUT = 40
EC2E_ROUTE_spill_OVERFLOW = true
"""


def test_a_job_that_touches_no_shared_path_costs_no_request_for_them(rig):
    start = len(rig.cloud.calls())
    ad = rig.submit("should_transfer_files = YES", script="echo hi").finished()
    moves = [call.operation for call in rig.cloud.calls(start) if "/jobs/" in call.resource]
    assert (ad["EC2SharedRoundTrips"], moves) == (0, ["PutObject", "GetObject"] * 2)


def test_aws_is_sent_nothing_readable_of_what_a_job_reads_or_writes_and_the_admin_has_the_names(rig):
    # These bytes do not compress, so any unsealed copy has them as they are.
    sizes = {"small": 500, "medium": 300_000, "large": 9_000_000, "chirped": 300_000, "unopened": 100_000}
    files = {name: os.urandom(size) for name, size in sizes.items()}
    data, control = rig.directory(files), os.urandom(5000)
    script = f"""PATH=/usr/bin:/usr/libexec/condor; set -e
        cat {data}/small {data}/medium {data}/large > /dev/null
        for size in 500 300000 9000000; do head -c $size /dev/urandom > {data}/made$size; done
        condor_chirp fetch {data}/chirped /tmp/x; head -c 200000 /dev/urandom > /tmp/y
        condor_chirp put /tmp/y {data}/put"""
    description = "should_transfer_files = YES\ntransfer_input_files = control\nwant_io_proxy = true"
    rig.cloud.note_bodies()
    job = rig.submit(f"{description}\n+EC2KeepOutputs = true", script=script, files={"control": control})
    assert job.finished(120)["ExitCode"] == 0
    bodies = rig.cloud.take_bodies()
    parcels = [
        base64.b64decode(found)
        for call, body in bodies
        if call.service == "sqs"
        for found in re.findall(rb'sealed\\":\\"([\w+/=]+)', body)
    ]
    assert parcels and sum(call.resource.endswith(".pack") for call, _ in bodies) >= 4
    sent = b"".join([*parcels, *(body for _, body in bodies)])
    assert control[100:132] in sent
    contents = {path.name: path.read_bytes() for path in data.iterdir()}
    assert len(contents) == 9
    assert [name for name, each in contents.items() if each[100:132] in sent or each[-32:] in sent] == []

    record = Path(rig.pool.knobs("EC2E_DATABASE")["EC2E_DATABASE"] + ".reads", "reads.jsonl")
    lines = [line for line in map(json.loads, record.read_text().splitlines()) if line["job"] == job.id]
    read = {(line["how"], line["path"]) for line in lines if line["how"] != "sent"}
    opened = {("opened", f"{data}/{name}") for name in ("small", "medium", "large")}
    assert read == {*opened, ("chirp", f"{data}/chirped")}


def test_a_dag_of_scripts_passes_files_by_absolute_path(rig):
    data = rig.directory({"in": "3\n1\n2\n"})
    node = "executable = $(JOB).sh\n+WantAWS = True\nqueue\n"
    files = {
        "the.dag": "JOB sort node.sub\nJOB first node.sub\nPARENT sort CHILD first\n",
        "node.sub": node,
        "sort.sh": f"#!/bin/sh\n/usr/bin/sort {data}/in > {data}/sorted\n",
        "first.sh": f"#!/bin/sh\n/usr/bin/head -1 {data}/sorted > {data}/first\n",
    }
    assert rig.submit_dag(files).finished(120)["ExitCode"] == 0
    assert (data / "first").read_text() == "1\n"


def test_the_ad_counts_the_bytes_and_submit_does_not_warn(rig):
    directory = rig.directory({"in": os.urandom(300_000), "job.sh": "#!/bin/sh\ncat in in > twice\n"})
    text = "executable = job.sh\n+WantAWS = True\nhold = true\nqueue\n"
    assert rig.run(["condor_submit", "-"], rig.user, directory, input=text).stderr == ""
    ad = rig.submit("executable = job.sh", directory=directory).finished()
    assert 300_000 <= ad["EC2SharedBytesRead"] < 310_000
    assert ad["EC2SharedBytesWritten"] == 600_000


def test_writes_to_the_shared_paths_do_not_count_against_request_disk(rig):
    job = rig.submit("request_disk = 2MB", script="head -c 50000000 /dev/zero > large; sleep 1")
    assert job.finished()["DiskUsage"] < 2048
    assert (job.directory / "large").stat().st_size == 50_000_000


def test_a_running_jobs_writes_are_seen_and_a_hold_keeps_them(rig):
    job = rig.submit(script="echo hello; echo half > partial; exec sleep 600")
    job.asleep()
    assert rig.run(["ec2e", "tail", job.id], job.user).stdout == "hello\n"
    assert job.streamed(name="partial") == "half\n"
    job.run("condor_hold")
    assert job.streamed() == "hello\n"


def test_a_job_that_waits_for_the_broker_says_so_and_goes_on_with_the_next(rig):
    far = rig.directory({"file": "far\n"})
    job = rig.submit(script=f"echo before >> lines; sleep 600; cat {far}/file; echo after >> lines")
    instance = job.asleep()
    os.kill(pid := rig.broker_pid(), signal.SIGSTOP)
    try:
        rig.cloud.kill(instance, "sleep")
        wait_for(lambda: "waits for the submit host" in rig.instance_log(instance, "EC2EAgentLog"))
    finally:
        os.kill(pid, signal.SIGKILL)
    assert job.finished()["EC2RunAttempts"] == 1
    assert (job.read("out"), job.read("lines")) == ("far\n", "before\nafter\n")


def test_a_job_that_waits_for_a_file_names_it_and_can_be_removed(rig):
    data = rig.directory({"large": os.urandom(200_000)})
    job = rig.submit(script=f"sleep 600; cat {data}/large")
    instance = job.asleep()
    with rig.fault("outage=s3:PutObject"):
        rig.cloud.kill(instance, "sleep")
        job.wait(EC2WaitReason=f"Waiting for the submit host to send {data}/large")
        job.run("condor_rm")
        wait_for(lambda: not rig.cloud.pids(instance, "cat"), "its process to end")
    job.gone()


def test_a_write_that_home_refuses_is_refused_to_the_job_or_holds_it_by_name(rig):
    script = "ls results; test -e go || sleep 600; echo made > results/made"
    job = rig.submit(script=script, files={"results/a": ""})
    job.asleep()
    (job.directory / "results").chmod(0o555)
    job.wake()
    ad = job.wait(lambda ad: ad["JobStatus"] in (HELD, COMPLETED))
    if ad["JobStatus"] == COMPLETED:
        assert (ad["ExitCode"], "Permission denied" in job.read("err")) == (2, True)
        return
    assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"]) == (12, errno.EACCES)
    assert f"{job.directory}/results/made" in ad["HoldReason"]
    (job.directory / "results").chmod(0o755)
    (job.directory / "go").touch()
    job.run("condor_release")
    assert (job.finished()["ExitCode"], job.read("results/made")) == (0, "made\n")


def test_a_job_waits_for_a_lock_at_home_and_keeps_it_while_the_broker_is_killed(rig):
    directory = rig.directory({"lock": "", "count": "0\n"})
    (directory / "job.sh").write_text(
        "#!/bin/sh\nexec 9<lock; flock 9; n=$(cat count); sleep 600; echo $((n + 1)) >count\n"
    )
    (directory / "job.sh").chmod(0o755)
    with (directory / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        job = rig.submit("executable = job.sh", directory=directory)
        job.waiting_for(f"{directory}/lock")
        assert "process" in json.dumps(job.why())
        (directory / "count").write_text("1\n")
        fcntl.flock(lock, fcntl.LOCK_UN)
        job.asleep()
        rig.kill_broker()
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        job.wake()
        assert job.finished()["EC2RunAttempts"] == 1
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert job.read("count") == "2\n"


def test_a_script_that_could_not_start_runs_once_it_is_mended(rig):
    job = rig.submit("executable = job.sh", files={"job.sh": "#!/no/such/shell\necho mended\n"})
    for holds in range(1, 5):
        assert job.wait(NumHolds=holds, JobStatus=5)["HoldReasonCode"] == 6
        if holds == 4:
            (job.directory / "job.sh").write_text("#!/bin/sh\necho mended\n")
        job.run("condor_release")
    job.finished()
    assert job.read("out") == "mended\n"


def test_a_container_runs_in_place_from_a_shared_image_and_one_in_a_sandbox_sees_the_paths(rig):
    busybox = shutil.which("busybox")
    files = {
        "root/marker": "inside\n",
        "data": "shared\n",
        "job.sh": "#!/bin/sh\ncat /marker $1data > $1$2\n",
    }
    directory = rig.directory(files)
    for name in ("bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp"):
        (directory / "root" / name).mkdir(parents=True)
    for name in ("sh", "cat"):
        shutil.copy(busybox, directory / "root/bin" / name)
    subprocess.run(["apptainer", "-q", "build", directory / "image.sif", directory / "root"], check=True)
    inside = "universe = container\ncontainer_image = image.sif\nexecutable = job.sh\n"
    sandboxed = f"should_transfer_files = YES\narguments = {directory}/ sandboxed"
    jobs = [rig.submit(inside + more, directory=directory) for more in ("arguments = ./ in-place", sandboxed)]
    assert [job.finished()["ExitCode"] for job in jobs] == [0, 0], jobs[0].read("err")
    assert [jobs[0].read(name) for name in ("in-place", "sandboxed")] == ["inside\nshared\n"] * 2


def test_a_job_gets_nothing_of_anothers_files_even_from_the_cache(rig):
    alice, bob = rig.users
    private = rig.directory({"secret": "alice's", ".ssh/key": "alice's key"})
    (private / "secret").chmod(0o600)
    own = rig.submit(script=f"cat {private}/secret {private}/.ssh/key")
    instance = own.finished()["EC2InstanceId"]
    assert own.read("out") == "alice's"
    script = f"""ln -s {private}/secret link; ln {private}/secret hard
        cat link hard ../{private.name}/secret {private}/.ssh/key; ls {alice.home}
        echo bob > link; echo bob > {private}/new; rm -f {private}/secret; echo end"""
    other = rig.submit(script=script, user=bob)
    assert (other.finished()["EC2InstanceId"], other.read("out")) == (instance, "end\n")
    assert sorted(os.listdir(private)) == [".ssh", "secret"]
    assert (private / "secret").read_text() == "alice's"
    assert (other.directory / "link").lstat().st_uid == bob.uid


def test_the_dot_names_of_every_home_are_closed_and_the_ad_names_them(rig):
    alice, bob = rig.users
    for user in rig.users:
        rig.run(
            f"chmod 755 .; umask 022; echo {user.name} | tee .pgpass .my.cnf > .gitconfig", user, user.home
        )
    script = f"""cd {bob.home}; cat .gitconfig .pgpass; cd {alice.home}; cat .my.cnf; echo > .k5login
        cd $_CONDOR_JOB_IWD; chirp=/usr/libexec/condor/condor_chirp
        $chirp fetch {bob.home}/.my.cnf -; $chirp fetch {alice.home}/.pgpass -"""
    job = rig.submit('want_io_proxy = true\n+EC2SharedPaths = "~/.my.cnf"', script=script)
    refused = job.finished()["EC2RefusedFiles"]
    assert job.read("out").split() == [bob.name, alice.name]
    of_bob, of_alice = (".pgpass", ".my.cnf"), (".k5login", ".pgpass")
    expected = {f"{bob.home}/{name}" for name in of_bob} | {f"{alice.home}/{name}" for name in of_alice}
    assert set(refused.split(", ")) == expected
    assert refused in job.why()["text"]


def test_the_key_files_that_an_owners_other_jobs_name_are_hidden_even_from_chirp(rig):
    keys = rig.directory(dict.fromkeys(("id", "secret", "token"), "SECRET") | {"plain": "plain"})
    waiting = [
        rig.submit(f"hold = true\n{lines}", script="true")
        for lines in (
            f'+EC2AccessKeyId = "{keys}/id"\n+EC2SecretAccessKey = "{keys}/secret"',
            f'+WantAWS = False\n+ScitokensFile = "{keys}/token"',
        )
    ]
    script = f"""for name in id secret token plain; do
        cat {keys}/$name; /usr/libexec/condor/condor_chirp fetch {keys}/$name -; done"""
    job = rig.submit("want_io_proxy = true", script=script)
    assert f"{keys}/token" in job.finished()["EC2RefusedFiles"]
    assert job.read("out") == "plainplain"
    rig.run(["condor_rm", *(each.id for each in waiting)])


@pytest.mark.slow
def test_key_files_that_local_jobs_named_while_the_broker_was_down_are_hidden(rig):
    keys = rig.directory({"waiting é": "SECRET", "left": "SECRET", "plain": "plain"})
    os.kill(broker := rig.broker_pid(), signal.SIGSTOP)
    try:
        waiting, left = (
            rig.submit(f'hold = true\n+WantAWS = False\n+ScitokensFile = "{keys}/{name}"', script="true")
            for name in ("waiting é", "left")
        )
        left.run("condor_rm")
        left.gone()
    finally:
        os.kill(broker, signal.SIGKILL)
    saved = Path(rig.run(["condor_config_val", "SPOOL"]).stdout.strip(), "ec2e.db.keyfiles")
    wait_for(lambda: saved.exists() and f"{keys}/left".encode() in saved.read_bytes(), "the history's search")
    job = rig.submit(script=f"cd {keys}; cat 'waiting é' left plain")
    job.finished()
    assert job.read("out") == "plain"
    waiting.run("condor_rm")


def test_a_job_that_saves_its_state_on_sigterm_resumes_after_a_spot_notice(rig):
    script = "test -e state && exec cat state\ntrap 'echo saved > state; exit 1' TERM; sleep 600 & wait"
    job = rig.submit(script=script)
    rig.cloud.spot_notice(job.asleep())
    assert (job.finished()["EC2RunAttempts"], job.read("out")) == (2, "saved\n")


def test_a_lost_attempt_leaves_what_it_had_written_and_frees_its_lock(rig):
    job = rig.submit(script="exec 9>lock; flock 9; echo try >> tries; sync tries; test -e go || sleep 600")
    instance = job.asleep()
    (job.directory / "go").touch()
    rig.cloud.kill(instance, "condor_startd")
    assert (job.finished()["EC2RunAttempts"], job.read("tries")) == (2, "try\ntry\n")


def test_an_overflow_route_takes_a_job_whose_directory_is_shared(rig):
    job = rig.submit('+Route = "spill"\n+WantAWS = undefined', script="cat in", files={"in": "read\n"})
    assert (job.finished()["EC2Route"], job.read("out")) == ("spill", "read\n")


def test_check_tests_the_paths_and_nothing_is_left_in_the_cloud(rig):
    assert "Jobs of route ec2 see" in rig.run(["ec2e", "check"]).stdout
    rig.run(["condor_rm", "-all"], check=False)
    rig.run(["ec2e", "drain", "--wait"])
    rig.wait_until_clean()
