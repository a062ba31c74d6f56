"""Workflows run by the real Snakemake. Each job starts another, which takes a second or two."""

import signal

from tests.api.adapters.user import AWKWARD

SNAKEMAKE = "snakemake", "--executor", "skerry", "--jobs", 10, "--scheduler", "greedy"
TWO_RULES = """
    rule second:
        input: "first"
        output: "second"
        shell: "true"

    rule first:
        output: "first"
        shell: "true"
"""


def test_rules_get_what_they_ask_for_and_a_refusal_or_failure_says_why(user):
    name = AWKWARD.removesuffix(" {{id}}")  # braces are Snakemake's own
    user.write(
        "Snakefile",
        f"""
        envvars: "NOTE"

        rule all:
            input: {f"made/{name}"!r}, "failing", "huge", "sliced"

        rule make:
            output: "made/{{name}}"
            threads: 6
            resources: mem="3GB", gpu=2, gpu_model="A100", runtime="2h", queue="special"
            shell: 'echo {{threads}} $CUDA_VISIBLE_DEVICES "$NOTE" > {{output:q}}'

        rule failing:
            output: "failing"
            resources: tasks=2, mem_mb=1000
            shell: "skerry run -n {{resources.tasks}} sh -c 'echo task$SKERRY_TASK_RANK'; false"

        rule huge:
            output: "huge"
            resources: gpu=1, gpu_memory="1TB"
            shell: "true"

        rule sliced:
            output: "sliced"
            resources: mig="1g.10gb"
            shell: "true"
        """,
    )
    user.env["NOTE"] = AWKWARD
    said = user.run(*SNAKEMAKE, "--keep-going", "--show-failed-logs", code=1)

    made, failed = user.jobs("make")[0], user.jobs("failing")[0]
    assert user.amounts(made) == {"slot": 1, "core": 6, "gpu": 2, "memory": "3000MB"}
    assert (user.system(made)["duration"], user.system(made)["gpu"]) == (7200, {"model": "A100"})
    assert made["queue"] == "special"
    gpus = ",".join(str(gpu["id"]) for gpu in made["placement"][0]["gpus"])
    assert (user.directory / "made" / name).read_text() == f"6 {gpus} {AWKWARD}\n"

    assert user.amounts(failed) == {"slot": 2, "core": 1, "memory": "500MB"}
    assert f"{failed['id']} failed: {failed['reason']['message']}" in said
    assert "task1\n" in user.read(f".snakemake/skerry_logs/failing.{failed['id']}.log")
    assert "task1\n" in said
    refusals = [line for line in said.splitlines() if "Not submitted to Skerry" in line]
    assert any("1 TB" in line for line in refusals) and any("1g.10gb" in line for line in refusals)


def occupy_the_nodes(user):
    """So that no job starts a Snakemake of its own."""
    user.daemon.submit({"command": ["sleep", "100"], "nodes": 2})


def test_a_workflow_outlives_the_daemon_and_an_interrupt_cancels_its_jobs(user):
    user.write("Snakefile", TWO_RULES)
    occupy_the_nodes(user)
    snakemake = user.start(*SNAKEMAKE, "--retries", 1)
    assert any("waits: " in line for line in snakemake.stdout)

    user.daemon.stop(kill=True)
    assert any("trying again" in line for line in snakemake.stdout)
    user.daemon.start()
    user.daemon.cancel(user.jobs("first")[0])
    user.sees("first", "result", ["CANCELED", None])  # It has seen that, and tries again.
    snakemake.send_signal(signal.SIGINT)

    user.finish(snakemake, code=1)
    user.sees(None, "result", [None, "CANCELED", "CANCELED"])


def test_a_workflow_submitted_all_at_once_keeps_its_order(user):
    user.write("Snakefile", TWO_RULES)
    occupy_the_nodes(user)

    user.run(*SNAKEMAKE, "--immediate-submit", "--notemp")

    _, first, second = user.jobs()
    assert second["state"] == "DEPEND"
    assert user.system(second)["dependencies"] == [{"scheme": "afterok", "value": first["id"]}]


def test_a_rule_written_for_slurm_gets_its_amounts_or_is_refused(user):
    rules = """
        rule all:
            input: "counted", "asks_slurm", "unknown"

        rule counted:
            input: "Snakefile"
            output: "counted"
            resources: nvidia_gpu=2, cpus_per_task=4, mem_mb_per_cpu=1000
            shell: "true"

        rule asks_slurm:
            output: "asks_slurm"
            resources: gres="gpu:1"
            shell: "true"

        rule unknown:
            input: "counted"
            output: "unknown"
            resources: gpu=lambda wildcards, input: len(open(input[0]).read())
            shell: "true"
    """
    user.write("Snakefile", rules)
    occupy_the_nodes(user)

    options = "--immediate-submit", "--notemp", "--keep-going", "--default-resources"
    process = user.start(*SNAKEMAKE, *options)
    said = process.communicate(timeout=100)[0]

    _, counted = user.jobs()
    assert user.amounts(counted) == {"slot": 1, "core": 4, "gpu": 2, "memory": "4000MB"}
    assert "gres asks only Slurm for GPUs" in said
    assert "gpu depends on an input" in said
    assert process.returncode == 1
