import os
import stat
import subprocess
import sys

import httpx
import pytest

from skerry.jobspec import SkerryError
from skerry.scheduler.host import state_dir
from tests import needs
from tests.daemon import SKERRY, eventually
from tests.disks import small_disk
from tests.preloaded import refused_start
from tests.shapes import shell


def anonymous(daemon, path, method="GET", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.request(method, daemon.url + path, headers=named, trust_env=False, verify=False)


def test_every_documented_route_but_the_open_ones_needs_the_token(serve):
    daemon = serve("--no-open-resources")
    routes = anonymous(daemon, "/openapi.json").json()["paths"]
    assert len(routes) > 10
    assert anonymous(daemon, "/healthz", "HEAD").status_code == 200  # as some probes ask

    for path, methods in routes.items():
        for method in methods:
            expected = 200 if path in ("/healthz", "/v1/schema/jobspec") else 401
            assert anonymous(daemon, path, method).status_code == expected, path
            assert (
                anonymous(daemon, path, method, authorization="Bearer no").status_code == expected
            )


def test_resources_are_open_only_to_a_direct_client_on_this_machine(serve):
    daemon = serve()
    job = daemon.submit({"command": ["sleep", "600"], "name": "secret-project"})

    listing = anonymous(daemon, "/v1/resources")

    assert listing.status_code == 200
    assert job["id"] not in listing.text
    assert "secret-project" not in listing.text
    assert anonymous(daemon, "/v1/resources", host="rebound.example").status_code == 401
    assert anonymous(daemon, "/v1/resources", x_forwarded_for="192.0.2.1").status_code == 401
    daemon.restart("--open-resources")
    assert anonymous(daemon, "/v1/resources", host="proxy.example").status_code == 200


def test_a_jobs_token_is_no_admins_and_ends_with_the_job(serve):
    daemon = serve()
    job = daemon.submit(shell("echo $SKERRY_TOKEN; sleep 600"))
    as_job = {"Authorization": "Bearer " + eventually(lambda: daemon.stdout(job)).strip()}
    node = job["placement"][0]["node"]

    assert daemon.http.get("/v1/jobs", headers=as_job).status_code == 200
    assert daemon.http.post(f"/v1/nodes/{node}/drain", headers=as_job).status_code == 403
    urgent = daemon.http.post("/v1/jobs?urgency=17", json=shell("true"), headers=as_job)
    assert urgent.status_code == 403

    daemon.wait(daemon.cancel(job))
    assert daemon.http.get("/v1/jobs", headers=as_job).status_code == 401


def test_state_is_private_must_stay_in_place_and_its_token_is_kept_out_of_logs(serve):
    daemon = serve()
    daemon.run(shell("echo private"))

    for path in daemon.state, *daemon.state.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    assert daemon.token not in daemon.log

    daemon.state.rename(moved := daemon.state.with_name("moved"))
    refused = daemon.http.post("/v1/jobs", json=shell("true"))
    assert (refused.status_code, len(daemon.jobs())) == (507, 1)
    assert "deleted or moved" in refused.json()["detail"]
    moved.rename(daemon.state)
    assert daemon.run(shell("echo back")) == "back\n"


def test_a_state_directory_that_others_can_write_to_is_made_private_or_refused(tmp_path):
    tmp_path.chmod(0o1777)
    state_dir.prepare(tmp_path)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700

    (tmp_path / "notes").touch()
    tmp_path.chmod(0o777)
    serve = [*SKERRY, "serve", "--state", tmp_path, "--listen", "127.0.0.1:0"]
    refused = subprocess.run(serve, capture_output=True, text=True, check=False, timeout=60)
    assert refused.returncode == 1 and f"others can write to {tmp_path}" in refused.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_a_group_of_ones_own_and_a_containers_volume_will_do_for_state(tmp_path, caplog):
    needs.root()
    (tmp_path / "notes").touch()
    tmp_path.chmod(0o775)
    assert (state_dir.prepare(tmp_path), caplog.text) == (tmp_path, "")

    os.chown(tmp_path, -1, 65534)
    with pytest.raises(SkerryError, match="others can write"):
        state_dir.prepare(tmp_path)

    with small_disk(tmp_path / "volume", "mode=777,uid=7") as volume:
        assert state_dir.prepare(volume) == volume
    assert "others can write" in caplog.text


def test_state_that_kubernetes_has_opened_to_a_pods_group_is_taken_again(tmp_path):
    needs.root()
    (tmp_path / "skerry.db").touch()
    os.chown(tmp_path, -1, 43210)
    tmp_path.chmod(0o2770)
    source = f"from skerry.scheduler.host.state_dir import *; prepare(Path({str(tmp_path)!r}))"

    def starts(groups):
        command = [sys.executable, "-c", source]
        return not subprocess.run(command, extra_groups=groups, capture_output=True).returncode

    assert starts([43210]) and not starts([])


def test_the_banners_curl_lines_work_as_pasted(serve):
    needs.program("curl")
    daemon = serve()
    lines = [line for line in daemon.log.splitlines() if line.startswith("  curl")]

    listing, job = (subprocess.check_output(line, shell=True, text=True) for line in lines)

    assert '"totals"' in listing
    assert daemon.jobs()[0]["id"] in job


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--listen", "0.0.0.0:0"], "--allow-plain-http"),
        (["--listen", "8750"], "HOST:PORT"),
        (["--nodes", "4"], "--topology"),
        (["--topology", "missing.xml"], "missing.xml"),
        (["--match-policy", "pakc"], "'pack'"),
    ],
)
def test_serve_refuses_bad_options_with_one_clear_line(tmp_path, options, words):
    environment = {
        **os.environ,
        "XDG_RUNTIME_DIR": str(tmp_path),
        "SKERRY_SHARED_DIR": str(tmp_path / "shared"),
    }

    code, errors = refused_start("--state", tmp_path / "state", *options, env=environment)

    assert code != 0
    assert words in errors
    assert errors.count("\n") == 1
