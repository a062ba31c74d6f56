"""The compose file's own commands on test hosts, and the units under a real systemd."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import needs
from tests.api.start.systemd import Systemd
from tests.daemon import EXAMPLES, eventually
from tests.needs import ROOT

PROGRAMS = Path(sys.executable).parent


@pytest.fixture(scope="module")
def services():
    """As compose itself reads them."""
    compose = [found] if (found := shutil.which("docker-compose")) else None
    compose = compose or [needs.program("docker"), "compose"]
    if subprocess.run([*compose, "version"], capture_output=True).returncode:
        pytest.skip("needs docker compose")
    command = [*compose, "--profile", "gpu", "config"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)["services"]


def run_container(network, name, service, volumes):
    """A host with the service's mounts and command, but without an image."""
    host = network.host(name)
    host.keep_private("/var/lib")
    host.keep_private("/run")
    host.run("mkdir", "-m700", "/var/lib/skerry")
    for mount in service["volumes"]:
        if isinstance(mount, dict):
            mount = f"{mount['source']}:{mount['target']}:{'ro' if 'read_only' in mount else 'rw'}"
        source, target, mode = mount.split(":")
        (volumes / source).mkdir(0o700, exist_ok=True)
        host.run("mount", "--mkdir", "--bind", "-o", mode, volumes / source, target)
    of_the_image = re.search(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    command = [*(service.get("entrypoint") or json.loads(of_the_image[1])), *service["command"]]
    env = {"PATH": f"{PROGRAMS}:/usr/bin:/bin", "XDG_RUNTIME_DIR": "/run"}
    with (volumes / f"{name}.log").open("wb") as log:
        process = subprocess.Popen([*host.prefix, *command], env=env, stdout=log, stderr=log)
    network.cleanup.callback(eventually, lambda: not host.pids())
    network.cleanup.callback(process.wait, 30)
    network.cleanup.callback(process.terminate)
    return host, process


def test_compose_starts_a_daemon_alone_and_agents_when_scaled(services, network, tmp_path):
    assert services["agent"]["deploy"]["replicas"] == 0
    assert services["skerry-gpu"]["command"] == services["skerry"]["command"]
    daemon, _ = run_container(network, "skerry", services["skerry"], tmp_path)

    def until_said(name, words):
        eventually(lambda: words in (tmp_path / f"{name}.log").read_text(), 60)

    until_said("skerry", "Listening on")
    env = {"PATH": f"{PROGRAMS}:/usr/bin:/bin"}
    daemon.run(*services["skerry"]["healthcheck"]["test"][1:], env=env)
    agents = [run_container(network, name, services["agent"], tmp_path) for name in ("a1", "a2")]
    for name in "a1", "a2":
        until_said(name, f"Joined as {name}")

    def resources():
        url = "http://127.0.0.1:8750/v1/resources"
        return json.loads(daemon.run(needs.program("curl"), "-s", "--noproxy", "*", url))

    def nodes():
        return {node["name"]: node["state"] for node in resources()["nodes"]}

    cores = int(daemon.run("sh", "-c", "lscpu -p=core | grep -v '#' | sort -u | wc -l"))
    eventually(lambda: list(nodes().values()).count("up") == min(cores, 3), 60)
    assert any("one machine" in warning for warning in resources()["warnings"])
    report = "sh", "-c", "echo $(hostname) $(grep Cpus_allowed_list /proc/self/status)"
    said = daemon.run(PROGRAMS / "skerry", "run", f"-N{min(cores, 3)}", *report, env=env).split()
    assert len(set(said[::3])) == len(set(said[2::3])) == min(cores, 3)
    agents[1][1].terminate()
    assert agents[1][1].wait(60) == 0
    eventually(lambda: set(nodes()) == {"skerry", "a1"})


def test_the_units_are_valid():
    units = sorted((EXAMPLES / "systemd").glob("*.service"))
    verify = [needs.program("systemd-analyze"), "verify", *units]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert (done.returncode, done.stderr, len(units)) == (0, "", 2)


def test_a_job_survives_a_restart_of_both_services(network, tmp_path):
    secret = "--join-token-file /etc/skerry/join-token"
    etc = {
        "skerry/join-token": "a secret for the test\n",
        "default/skerry": f"SKERRY_OPTIONS=--agents 127.0.0.1:8751 {secret}\n",
        "default/skerry-agent": "SKERRY_JOIN=127.0.0.1:8751\nSKERRY_OPTIONS=--name worker\n",
    }
    systemd = Systemd(network, network.host("head"), tmp_path, etc)
    skerry = PROGRAMS / "skerry"

    def have_joined(times):
        return eventually(lambda: systemd.log.read_text().count("Joined as worker") >= times, 60)

    systemd.run("systemctl", "start", "skerry", "skerry-agent")
    have_joined(1)
    script = "touch $SKERRY_NODE; until [ -e go ]; do sleep 0.1; done; cat /proc/self/cgroup"
    job = systemd.run(skerry, "submit", "-N2", "--cwd", tmp_path, "sh", "-c", script).strip()
    eventually(lambda: (tmp_path / "head").exists() and (tmp_path / "worker").exists())
    systemd.run("systemctl", "restart", "skerry", "skerry-agent")
    have_joined(2)
    (tmp_path / "go").touch()
    systemd.run(skerry, "wait", job)
    scopes = re.findall(r"^0::/skerry.slice/([^/\s]+)", systemd.run(skerry, "logs", job), re.M)
    assert len(set(scopes)) == 2
    assert systemd.run("systemctl", "show", "--value", "-pDelegate", scopes[0]) == "yes\n"

    systemd.run("systemctl", "stop", "skerry", "skerry-agent")
    eventually(lambda: "run-" not in systemd.run("systemctl", "list-units", "--type=scope"))
    assert not systemd.run("systemctl", "--failed", "--no-legend")
