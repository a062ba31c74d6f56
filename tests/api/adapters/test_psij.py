"""Programs that use the real PSI/J."""

import json
import textwrap

from tests.api.adapters.user import AWKWARD

PRELUDE = """
import json, time
from datetime import timedelta
from psij import InvalidJobException, Job, JobAttributes, JobExecutor, JobSpec, JobState
from psij import ResourceSpecV1, SubmitException

executor = JobExecutor.get_instance("skerry")

def submit(script, *arguments, **spec):
    job = Job(JobSpec("sh", ["-c", script, "sh", *arguments], **spec))
    executor.submit(job)
    return job

def tell(*values):
    print(json.dumps(values, default=str), flush=True)

def tell_end(job):
    status = job.wait()
    tell(status.state, status.exit_code, status.message)
"""
COMPLETED = ["COMPLETED", 0, None]


def program(user, text):
    return "python", user.write("program.py", PRELUDE + textwrap.dedent(text))


def told(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("[")]


def test_every_field_of_a_job_reaches_skerry(user):
    (user.directory / "there").mkdir()
    user.write("there/in", "read\n")
    user.env["INHERITED"] = "inherited"
    text = f"""
        resources = ResourceSpecV1(
            cpu_cores_per_process=3, gpu_cores_per_process=1, memory=8 * 2**30, node_count=2
        )
        resources.processes_per_node = 2
        attributes = JobAttributes(
            duration=timedelta(hours=1), queue_name="special",
            custom_attributes={{"skerry.gpu_model": "A100", "skerry.urgency": 20, "pbs.l": "x"}},
        )
        tell_end(submit(
            'echo "$SKERRY_NODE $(cat) $1 $GIVEN $INHERITED"; echo oops >&2', {AWKWARD!r},
            name="wide", directory="there", environment={{"GIVEN": 7}}, stdin_path="in",
            stdout_path="out", stderr_path="err", resources=resources, attributes=attributes,
        ))
        tell_end(submit(
            'echo "${{INHERITED-bare}} $CUDA_VISIBLE_DEVICES"; cat $PSIJ_NODEFILE; echo oops >&2',
            name="whole", inherit_environment=False, stdout_path="bare",
            resources=ResourceSpecV1(exclusive_node_use=True),
        ))
    """
    assert told(user.run(*program(user, text))) == [COMPLETED] * 2

    wide, whole = user.jobs()
    assert user.amounts(wide) == {"node": 2, "slot": 2, "core": 3, "gpu": 1, "memory": "2GB"}
    assert (wide["name"], wide["urgency"], wide["queue"]) == ("wide", 20, "special")
    assert (user.system(wide)["duration"], user.system(wide)["gpu"]) == (3600, {"model": "A100"})
    expected = [f"node{n} read {AWKWARD} 7 inherited" for n in (0, 0, 1, 1)]
    assert sorted(user.read("there/out").splitlines()) == expected
    assert user.read("there/err") == "oops\n" * 4
    assert user.read("bare") == f"bare 0,1,2,3\n{whole['placement'][0]['node']}\n"
    assert user.system(whole)["duration"] == 600


def test_launchers_and_their_scripts_run_once(user):
    user.write("pre.sh", "cp $PSIJ_NODEFILE nodes; echo pre >>around; export SET=set")
    user.write("post.sh", "echo post >>around")
    text = f"""
        tell_end(submit(
            'echo "$SKERRY_NODE $SET $CUDA_VISIBLE_DEVICES $1"', {AWKWARD!r}, stdout_path="spread",
            pre_launch="./pre.sh", post_launch="./post.sh",
            resources=ResourceSpecV1(2, processes_per_node=2, gpu_cores_per_process=1),
            attributes=JobAttributes(custom_attributes={{"skerry.gpu_affinity": "per-task"}}),
        ))
        for launcher in "single", "multiple":
            tell_end(submit(
                "echo x", launcher=launcher, stdout_path=launcher,
                resources=ResourceSpecV1(process_count=3),
            ))
    """
    assert told(user.run(*program(user, text))) == [COMPLETED] * 3

    assert user.read("around") == "pre\npost\n"
    assert user.read("nodes") == "node0\nnode0\nnode1\nnode1\n"
    expected = [f"node{node} set {gpu} {AWKWARD}" for node in (0, 1) for gpu in (0, 1)]
    assert sorted(user.read("spread").splitlines()) == expected
    assert (user.read("single"), user.read("multiple")) == ("x\n", "x\n" * 3)


def test_a_refusal_or_a_bad_end_says_why(user):
    text = """
        tell_end(submit("exit 7"))
        tell_end(submit("sleep 100", attributes=JobAttributes(timedelta(seconds=0.1))))
        stranger = Job()
        executor.attach(stranger, "f12345")
        tell_end(stranger)
        for spec in (
            {"resources": ResourceSpecV1(gpu_cores_per_process=5)},
            {"attributes": JobAttributes(custom_attributes={"skerry.gpu": 1})},
            {"launcher": "nonesuch"},
            {"attributes": JobAttributes(custom_attributes={"skerry.gpu_model": "A100"})},
        ):
            try:
                submit("true", **spec)
            except InvalidJobException as error:
                tell(error.message)
        try:
            JobExecutor.get_instance("skerry", url="unix:absent").submit(Job(JobSpec("true")))
        except SubmitException as error:
            tell(error.message, error.transient)
    """
    said = told(user.run(*program(user, text)))
    failed, late, stranger, huge, custom, launcher, no_gpu, absent = said

    first, second = user.jobs()
    assert failed == ["FAILED", 7, f"{first['id']} failed: {first['reason']['message']}"]
    assert late[::2] == ["FAILED", f"{second['id']} timed out: {second['reason']['message']}"]
    assert stranger[0] == "FAILED" and "has no job" in stranger[2]
    assert "needs 5 GPUs" in huge[0]
    assert "skerry.gpu_model" in custom[0]
    assert "nonesuch" in launcher[0]
    assert "asks for none" in no_gpu[0]
    assert "no daemon at unix:absent" in absent[0] and absent[1] is True


def test_jobs_are_followed_listed_attached_and_canceled_across_a_restart(user):
    text = """
        states = []
        executor.set_job_status_callback(lambda job, status: states.append(status.state))
        first = submit("sleep 100", resources=ResourceSpecV1(2, exclusive_node_use=True))
        first.wait(target_states=JobState.ACTIVE)
        tell(executor.list() == [first.native_id])
        input()
        second = submit("true")
        tell(second.status.state, second.status.message)
        twin = Job()
        JobExecutor.get_instance("skerry").attach(twin, first.native_id)
        twin.cancel()
        for job in first, twin, second:
            tell_end(job)
        while len(states) < 6:  # a callback follows the change that it tells of
            time.sleep(0.01)
        tell(*states)
    """
    process = user.start(*program(user, text))
    assert told(process.stdout.readline()) == [[True]]

    user.daemon.stop(kill=True)
    print(file=process.stdin, flush=True)
    assert "trying again" in process.stdout.readline()
    user.daemon.start()

    waiting, first, twin, second, states = told(user.finish(process))
    assert waiting[0] == "QUEUED" and user.jobs()[0]["id"] in waiting[1]
    assert (first[0], twin[0], second) == ("CANCELED", "CANCELED", COMPLETED)
    assert states == ["QUEUED", "ACTIVE", "QUEUED", "CANCELED", "ACTIVE", "COMPLETED"]
    assert len(user.jobs()) == 2
