"""A root daemon's jobs run as their users, and can do nothing that those could not."""

import os
import pwd
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import File, Stream
from skerry.scheduler.model.events import PartEnded, PartNoted
from skerry.scheduler.node.launch.output import archive_path
from tests import needs
from tests.scheduler.node.rig import CPUS, is_alive, job, keys
from tests.scheduler.node.shepherd.jobs import HIDING_PLACES

NOBODY = pwd.getpwnam("nobody")


@pytest.fixture(autouse=True)
def public(node, monkeypatch):
    """A directory like /tmp. Jobs' temporary directories go into it, and must all be removed."""
    needs.root()
    directory = Path(tempfile.mkdtemp(dir="/tmp"))
    directory.chmod(0o1777)
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield directory
    left = list(directory.glob("skerry-job-*"))
    shutil.rmtree(directory)
    assert not left


def theirs(*tasks, uid=NOBODY.pw_uid, **fields):
    return replace(job(*tasks, **fields), uid=uid)


def test_a_task_has_its_users_ids_and_login_and_no_privilege(node):
    line = "echo $USER $HOME; id -G; grep -E '^(Uid|CapPrm)' /proc/self/status"
    login, groups, uids, capabilities = node.run(theirs(line)).stdout.splitlines()
    assert login == f"nobody {NOBODY.pw_dir}"
    assert set(map(int, groups.split())) == set(os.getgrouplist("nobody", NOBODY.pw_gid))
    assert uids.split()[1:] == [str(NOBODY.pw_uid)] * 4
    assert int(capabilities.split()[1], 16) == 0
    assert node.run(theirs("id -u; id -G", uid=54321)).stdout.split() == ["54321", "65534"]


def test_a_named_file_is_kept_from_a_directory_that_its_user_may_not_list(node):
    launch = theirs("mkdir -m300 blind; echo mine > blind/own")
    launch = replace(launch, jobspec=launch.jobspec._replace(scratch=True, keep=("blind/own",)))
    node.run(launch)

    assert archive_path(node.state, keys(launch)[0]).read_bytes().endswith(b"mine\n")


def test_files_are_kept_with_the_users_rights(node, public):
    (secret := public / "secret").write_text("password\n")
    secret.chmod(0o600)
    line = f"echo mine > own; ln -s {secret} link; mkdir -p out/shut; chmod 0 out/shut"
    launch = theirs(line)
    launch = replace(launch, jobspec=launch.jobspec._replace(scratch=True, keep=("*",)))

    assert set(node.run(launch).losses) == {"not kept (Permission denied): 'link', 'out/shut/'"}
    archive = archive_path(node.state, keys(launch)[0])
    assert b"mine" in archive.read_bytes() and b"password" not in archive.read_bytes()
    assert (archive.stat().st_uid, stat.S_IMODE(archive.stat().st_mode)) == (0, 0o600)


def test_what_only_root_may_open_is_out_of_reach(node, public):
    secret = public / "private" / "secret"
    secret.parent.mkdir(0o700)
    secret.write_text("password\n")
    (public / "link").symlink_to(secret)
    ways = [{"cwd": str(secret.parent)}]
    for path in (str(secret), f"{public}/link"):
        ways += [{"stdin": path}, {"stdout": Stream(path)}, {"stderr": Stream(path, label=True)}]
    for way in ways:
        outcome = node.run(theirs(["cat"], **way))
        assert (outcome.failure.note.rpartition(": ")[2], outcome.stdout) == (
            "Permission denied",
            "",
        )
    with pytest.raises(SkerryError, match=r"cannot read the hostfile .*: Permission denied$"):
        node.loop.run_until_complete(node.runner.read(str(secret), NOBODY.pw_uid))
    assert secret.read_text() == "password\n"


@pytest.mark.parametrize("uid", [NOBODY.pw_uid, 0])
def test_output_sent_to_a_descriptor_cannot_pass_for_news_from_the_starter(node, uid):
    shepherd = node.shepherd
    last = max(int(fd.name) for fd in Path(f"/proc/{shepherd}/fd").iterdir())
    for fd in range(3, last + 8):
        outcome = node.run(theirs("echo text", uid=uid, stdout=Stream(f"/dev/fd/{fd}")))
        assert not outcome.failure or outcome.failure.note.startswith("cannot open")
    assert node.shepherd == shepherd


def test_files_and_the_temporary_directory_are_the_users(node, public):
    files = (File("d/f", stat.S_IFREG | 0o600, b"data"),)
    line = "cd $SKERRY_JOB_TMPDIR; stat -c %U%a . d/f; chmod 0 d ."
    node.run(theirs(line, files=files, stdout=Stream(f"{public}/out")))
    assert (public / "out").read_text().split() == ["nobody700", "nobody600"]
    assert (public / "out").owner() == "nobody"


def test_a_link_in_place_of_the_temporary_directory_is_removed_and_not_followed(node, public):
    line = "mkdir -p data/set; rmdir $SKERRY_JOB_TMPDIR; ln -s $PWD/data $SKERRY_JOB_TMPDIR"
    outcome = node.run(theirs(line, cwd=str(public)))
    assert (outcome.status, outcome.notes) == (0, ())
    assert stat.S_IMODE((public / "data" / "set").stat().st_mode) == 0o755


@pytest.mark.parametrize(("label", "prefix"), [(False, ""), (True, "0: ")])
def test_output_is_kept_though_the_state_directory_is_private(node, label, prefix):
    line = f"echo a; echo b > /dev/stdout; ls {node.state}/output 2> /dev/stderr"
    outcome = node.run(theirs(line, stdout=Stream(label=label)))
    assert outcome.stdout == f"{prefix}a\n{prefix}b\n"
    assert "Permission denied" in outcome.stderr


def test_the_cleanup_command_runs_as_the_user(node, public):
    node.open(hooks=[lambda plan, *_: plan.update(cleanup=["touch", f"{public}/cleaned"])])
    node.run(theirs("true"))
    assert (public / "cleaned").owner() == "nobody"


@pytest.mark.parametrize("relief", ["success", "an admin"])
def test_a_part_lasts_for_as_long_as_its_cleanup_command_fails(node, public, relief):
    cleanup = ["sh", "-c", f"echo >> {public}/tries; test -e {public}/mended"]
    node.open(hooks=[lambda plan, *_: plan.update(cleanup=cleanup)])
    launch = theirs("true")
    node.runner.launch(launch)
    warning = node.until(lambda: node.heard(PartNoted, *keys(launch)))
    assert "exited with code 1; it keeps its resources" in warning.note
    node.until(lambda: (public / "tries").stat().st_size > 1)
    assert not node.heard(PartEnded, *keys(launch))

    (public / "mended").touch() if relief == "success" else node.runner.clear()
    outcome = node.wait(launch)
    assert (outcome.status, outcome.failure) == (0, None)
    assert bool(outcome.notes) == (relief == "an admin")


def test_a_users_strays_die_with_their_own_job(node):
    neighbour = theirs("echo up; exec sleep 100")
    node.start(neighbour)
    assert not is_alive(int(node.run(theirs(HIDING_PLACES["no environment"])).stdout))
    node.runner.stop(*keys(neighbour))
    node.wait(neighbour)


def test_a_user_cannot_leave_the_cgroup(confined):
    line = """
        for door in $(find /sys/fs/cgroup -maxdepth 2 -name cgroup.procs); do echo $$ > $door; done
        taskset -c 0-1023 grep Cpus_allowed_list /proc/self/status
    """
    assert confined.run(theirs(line)).stdout.split()[1] == str(CPUS[0])


def test_a_job_takes_no_group_that_its_user_is_not_in(node):
    outcome = node.run(theirs("id -g", group="root"))
    assert outcome.stdout == f"{NOBODY.pw_gid}\n"
    assert "may not take the group 'root'" in outcome.notes[0]


def test_a_missing_tmpdir_is_made_as_the_user(node, public):
    (public / "private").mkdir(0o700)
    for name in "new", "private/new":
        assert node.run(theirs("true", environment={"TMPDIR": str(public / name)})).status == 0
    assert [(path, path.owner()) for path in public.rglob("new")] == [(public / "new", "nobody")]
