"""A home's secrets stay at home, by one rule for the shared paths and chirp. All of them here are dummies."""

import errno
import os
import pwd
import queue
import subprocess
import threading
from types import SimpleNamespace

import pytest

from ec2e.as_user import reach
from ec2e.as_user.bounds import ProtectedError
from ec2e.protocol.chirp import FileCall
from ec2e.protocol.path_steps import Batch, Open
from ec2e.protocol.work import Chirp, Files, SharedPaths
from ec2e.sandbox.submit_side.chirp_files import ChirpFile
from ec2e.sandbox.submit_side.submit import find_gone
from ec2e.shared_paths.home.packing import Packer
from ec2e.system.named_secrets import ALWAYS_KEPT, NamedSecrets
from tests.unit.shared_paths.rig import EXCLUDE

SECRETS = [
    *(".git-credentials", ".pgpass", ".my.cnf", ".k5login", ".kube/config", ".docker/config.json"),
    *(".config/gh/hosts.yml", ".Renviron", ".config/gcloud/credentials.db", ".config/git/credentials"),
    *(".config/rclone/rclone.conf", ".azure/msal_token_cache.json", ".cache/huggingface/token"),
    *(".cargo/credentials.toml", ".m2/settings.xml", ".local/share/keyrings/login.keyring", ".npmrc"),
    *(".local/share/jupyter/runtime/kernel.json", ".globus/userkey.pem", ".bash_history"),
    *(".ssh/id_ed25519", ".PYPIRC", "dotfiles/s3cfg", "dotfiles/hub/token"),
    *("keys/id_rsa", "keys/sso/token", "dotfiles/oci", "dotfiles/helm/repositories"),
    *("project/id", "project/pgpass", "project/kube", "project/s3cfg", "project/oci"),
    *("vault/key", "vault/deep/key"),
]
READ_ONLY = [
    ".gitconfig",
    ".local/lib/module.py",
    ".conda/envs/a/python",
    ".local/bin/a",
    "bin/a",
    "dotfiles/rc",
]
WRITABLE = [".cache/huggingface/hub/model", ".cache/matplotlib/fonts", "project/.git/config", "scratch/run/a"]
LINKS = {
    ".s3cfg": "dotfiles/s3cfg",
    ".config/hub": "../dotfiles/hub",
    ".Rprofile": "dotfiles/rc",
    ".s": "scratch",
    ".ssh/id_rsa": "../keys/id_rsa",
    ".ssh/sso": "../keys/sso",
    ".kube/cache/oci": "../../dotfiles/oci",
    ".config/hub/helm": "../helm",
    # These lead to no secret.
    ".kube/home": "..",
    ".tool/bin/config": "../../project/.git/config",
}
HARD_LINKS = {
    "project/id": ".ssh/id_ed25519",
    "project/pgpass": ".pgpass",
    "project/kube": ".kube/config",
    "project/s3cfg": "dotfiles/s3cfg",
    "project/oci": "dotfiles/oci",
    "scratch/run/a": ".cache/matplotlib/fonts",
}


def furnish(home):
    for name in (*SECRETS, *READ_ONLY, *WRITABLE, "vault/.no-ec2", ".tool/pyvenv.cfg"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("SECRET\n" if name in SECRETS else "plain\n")
    for name, target in LINKS.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).symlink_to(target)
    for name, target in HARD_LINKS.items():
        (home / name).unlink()
        (home / name).hardlink_to(home / target)


class Home:
    """It asks both chirp and `Reach`, which the shared paths use, and checks that they agree."""

    def __init__(self, path):
        self.path, self.listed, self.owners = path, (), path

    def allows(self, name, writing=False):
        iwd = f"{self.owners}/scratch/run"
        shared = SharedPaths((str(self.path),), EXCLUDE, "o", str(self.owners), listed=self.listed, iwd=iwd)
        path, bounds = bytes(self.path / name), reach.Reach(shared)
        try:
            if writing:
                bounds.check_write(path)
            with bounds.place(path):
                number = 0
        except ProtectedError:
            number = errno.EACCES
        self.files = Files(iwd, chirp=Chirp(files=True, exclude=EXCLUDE), shared_paths=shared)
        answer = self.chirp("write", name, flags="wac" if writing else "r")
        assert (answer.errno, bool(answer.protected)) == (number, bool(number)), name
        return not number

    def chirp(self, verb, name, target="", **more):
        call = FileCall(verb, bytes(self.path / name), bytes(self.path / target), **more)
        return ChirpFile(self.files, call, 0).run(None)


@pytest.fixture
def home(tmp_path, monkeypatch):
    made = Home(tmp_path / "home")
    furnish(made.path)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="o", pw_dir=str(made.owners)))
    return made


def test_only_the_open_names_are_read_and_only_caches_are_written(home):
    everything = [*SECRETS, *READ_ONLY, *WRITABLE]
    assert [name for name in everything if home.allows(name)] == READ_ONLY + WRITABLE
    new = [".forward", ".pam_environment", ".config/autostart", ".local/lib/a.pth", "bin/ls", "vault/new"]
    assert [name for name in everything + new if home.allows(name, writing=True)] == WRITABLE


def test_the_rule_holds_where_the_home_is_reached_by_another_path(home, tmp_path):
    home.owners = tmp_path / "link"
    home.owners.symlink_to("home")
    assert [name for name in SECRETS if home.allows(name)] == []
    assert home.allows("scratch/run/a")


def test_the_owner_opens_what_is_listed_but_no_built_in_secret_and_no_way_to_log_in(home):
    listed = ("", ".pgpass", ".config/gh", ".s3cfg", ".cache", ".local", ".ssh", ".k5login", "vault/deep")
    home.listed = tuple(str(home.path / name) for name in listed)
    below_local = [name for name in SECRETS if name.startswith(".local/")]
    opened = [".pgpass", ".k5login", ".config/gh/hosts.yml", *below_local, "dotfiles/s3cfg"]
    opened += ["project/pgpass", "project/s3cfg"]
    assert [name for name in SECRETS if home.allows(name)] == opened
    names = (".pgpass", ".local/lib/module.py", ".k5login", ".local/bin/a")
    assert [home.allows(name, writing=True) for name in names] == [True, True, False, False]


def test_a_link_in_the_place_of_what_was_opened_opens_nothing_more(home):
    home.listed = (str(home.path / "data"),)
    (home.path / "data").symlink_to(".kube")
    assert not home.allows(".kube/config")
    bounds = reach.Reach(SharedPaths(home.listed, EXCLUDE, "o", str(home.path)))
    assert bounds.closes(bytes(home.path / "data/config"))


def test_no_move_removal_or_mode_gives_a_secret_another_name(home):
    assert home.allows("scratch")
    for name in (".cache", ".cache/huggingface", ".config", ".cargo", "dotfiles", ".s3cfg", "vault", ""):
        for call in (("rename", name, "../moved"), ("rename", "project", name), ("rmall", name)):
            assert home.chirp(*call).errno == errno.EACCES, call
        assert home.chirp("chmod", name, mode=0o300).errno == errno.EACCES, name
    assert all((home.path / name).read_text() == "SECRET\n" for name in SECRETS)


def test_a_job_is_refused_closed_names_and_its_figures_name_the_latest(site):
    furnish(site.share)
    subprocess.run(["chown", "-hR", f"--reference={site.share}", site.share], check=True)
    run = site.start(home=str(site.share))
    output = run.shell(f"cat {' '.join(SECRETS)} 2>&1", status=1)
    assert output.splitlines() == [f"cat: {name}: Permission denied" for name in SECRETS]
    assert f"{site.share}/vault/key" in run.usage.refused
    refused = ["ls vault", "ls .kube", "ln .pgpass x", "mv vault v", "rm vault/.no-ec2", "echo > .rhosts"]
    assert run.shell("".join(f"if ({each}) 2> /dev/null; then echo {each!r}; fi\n" for each in refused)) == ""
    assert run.usage.refused[-1] == f"{site.share}/.rhosts"
    assert "No such file" in run.shell("cat .absent", status=1)
    run.shell("ls -la . .config; mkdir -p .config/matplotlib .cache/new; echo > .cache/new/file")
    site.at_home("rm vault/.no-ec2")
    run.paths.told()
    assert run.shell("cat vault/key") == "SECRET\n"


def test_a_link_from_a_closed_directory_closes_neither_a_program_nor_the_jobs_own_tree(home):
    (home.path / "scratch/run/data").mkdir()
    (home.path / "project/tool").touch(0o755)
    targets = ("scratch", "scratch/run/data", "project/tool")
    for number, target in enumerate(targets):
        (home.path / f".kube/{number}").symlink_to(home.path / target)
    assert all(map(home.allows, targets))


def test_a_marker_above_a_shared_path_closes_it(site):
    site.at_home("echo SECRET > file")
    (site.top / ".no-ec2").touch()
    assert "SECRET" not in (run := site.start()).spawn("cat", "file").communicate()[0]
    assert run.usage.refused[0] == str(site.share)


def test_dot_files_and_private_files_are_sent_only_when_opened_or_like_those_being_read(site, monkeypatch):
    site.at_home("""for n in $(seq 40); do echo $n > $n.txt; done; echo x > .env
        umask 077; for n in $(seq 40); do echo $n > $n.dat; done; echo x | tee me.keytab > id_rsa""")
    sent, pack = set(), Packer._read_pieces

    def note(packer, wanted):
        sent.update(os.path.basename(each.path).decode() for each in wanted)
        return pack(packer, wanted)

    monkeypatch.setattr(Packer, "_read_pieces", note)
    run = site.start(likely=[site.share / ".env"])
    run.shell("ls -la; stat .env id_rsa; cat *.txt 1.dat")
    assert {name for name in sent if not name.endswith(".txt")} == {"1.dat"}
    before = run.usage.shared_round_trips
    run.shell("cat *.dat")
    assert run.usage.shared_round_trips - before < 15
    assert sent.isdisjoint({".env", "me.keytab", "id_rsa"})
    assert run.shell("cat .env me.keytab") == "x\nx\n"


def test_a_key_file_that_another_job_has_named_is_hidden_from_then_on_unless_it_is_listed(site):
    site.at_home(
        "mkdir keys data; echo SECRET >keys/real; ln -s keys/real key; ln keys/real hard; echo a >data/a"
    )
    running = site.start()
    running.shell("echo >begun; sync begun")
    named = [str(site.share / name) for name in ("key", "data", "absent")]
    later = [f"/keys/{number}" for number in range(ALWAYS_KEPT)]
    site.key_files.note((site.shared.user, path) for path in named + later)
    step = Open(99, bytes(site.share / "keys/real"), False)
    assert running.ask(Batch(len(running.landed), (step,))).steps[0].errno == errno.EACCES
    refused = ["cat key", "cat keys/real", "cat hard", "mv keys moved", "rm key", "echo >keys/real"]
    script = "".join(f"if ({each}) 2>/dev/null; then echo {each!r}; fi\n" for each in refused)
    assert site.run(f"{script}cat data/a; echo >absent") == "a\n"
    assert site.run("cat key", listed=(named[0],)) == "SECRET\n"


def test_a_key_file_outlasts_a_restart_and_any_number_of_later_ones_unless_it_is_gone(site):
    site.at_home("touch old; ln -s nowhere link; mkdir closed; touch closed/key; chmod 0 closed")
    kept = [str(site.share / name) for name in ("old", "link", "closed/key", "named again")]
    absent = [str(site.share / f"{number:04}") for number in range(2 * ALWAYS_KEPT)]
    user, file = site.shared.user, site.top / "other keyfiles"
    pruners = queue.SimpleQueue()

    def look(account, paths):
        pruners.put(threading.current_thread())
        secrets.note([(user, kept[-1])])
        return find_gone(site.helper, account, paths)

    file.write_text("{")
    secrets = NamedSecrets(file, look)
    secrets.note([("b", "/b"), *((user, path) for path in kept + absent)])
    pruners.get(timeout=60).join()
    site.at_home("chmod 700 closed")
    expected = [tuple(sorted(kept + absent[-ALWAYS_KEPT:])), ("/b",), ()]
    for each in (secrets, NamedSecrets(file, look)):
        assert [each.of(account) for account in (user, "b", "c")] == expected
