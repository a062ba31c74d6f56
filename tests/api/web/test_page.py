"""The page in real Chromium, behind a proxy. It is one file so that one browser serves it all."""

import re

from playwright.sync_api import expect

from skerry.jobspec.builder import build
from tests import needs
from tests.api.web.conftest import RECORDED
from tests.callers import ADA, bearer
from tests.daemon import eventually
from tests.shapes import SLEEP, shell

HOSTILE = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>"


def sleeper(name, **fields):
    return {"command": SLEEP, "name": name, **fields}


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def token_for(daemon, role):
    return bearer(daemon, ADA, role)["Authorization"].removeprefix("Bearer ")


def test_signing_in_leaves_the_token_out_of_the_address_and_history(tab, daemon):
    page = tab.page
    expect(region(page, "Waiting")).to_contain_text("No job waits.")
    history = page.evaluate("navigation.entries().map(entry => entry.url)")
    assert history and not [url for url in [page.url, *history] if daemon.token in url]

    button(page, "Sign out").click()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("token is not valid here")
    page.get_by_label("Token").fill(f" {daemon.token} ")
    page.keyboard.press("Enter")
    expect(page.locator(".connection")).to_have_text("Live")
    expect(region(tab.open("jobs?name=none"), "Jobs")).to_contain_text("No job matches")


def test_the_map_follows_jobs_and_says_why_one_waits(tab, daemon):
    page = tab.open("map?node=gpu0")
    node = page.get_by_role("article", name="gpu0")
    expect(node.locator(".core")).to_have_count(40)
    node.locator(".excluded").hover()
    expect(page.get_by_role("tooltip")).to_contain_text("outside the cpuset")

    first = daemon.submit(sleeper("createsim", cores=24, gpus=1, duration=600))["id"]
    daemon.submit(sleeper("ddcmd", cores=20, duration=600))

    expect(node.locator(f".core[data-job={first}] text")).to_have_text([first[-2:]] * 24)
    expect(node.locator(".gpu.held")).to_have_count(1)
    expect(region(page, "Waiting")).to_contain_text(f"16 free: 24 are held by {first}")
    expect(region(page, "Totals")).to_contain_text("Cores in use24 of")
    expect(region(page, "Totals")).to_contain_text("licence in use0 of 10")

    region(page, "Waiting").get_by_role("link", name="ddcmd").click()
    expect(region(page, "The node that comes closest").locator(".core.held")).to_have_count(24)
    button(page, "Hold").click()
    button(page, "Release").click()

    tab.open("timeline?span=30m")
    running, reserved = page.locator(".run.running"), page.locator(".run.reserved")
    expect(reserved).to_contain_text("ddcmd")
    expect(page.locator(".row.load")).to_contain_text(["Cores in use", "GPUs in use"])
    ends = running.bounding_box()["x"] + running.bounding_box()["width"]
    assert abs(reserved.bounding_box()["x"] - ends) < 3
    daemon.cancel(first)
    expect(page.locator(f".run.canceled[data-job={first}]")).to_be_visible()
    expect(running).to_contain_text("ddcmd")


def test_slices_and_shares_are_drawn_within_their_gpus(tab, daemon):
    on_mig = {"constraint": {"hostlist": ["mig0"]}, "queue": "any"}
    piece = daemon.submit(build(SLEEP, mig="3g.40gb", **on_mig))["id"]
    share = daemon.submit(build(SLEEP, gpu_memory="20GB", **on_mig))["id"]

    page = tab.open("map?node=mig0")

    expect(page.locator(f".piece[data-job={piece}]")).to_contain_text("3g.40gb")
    expect(page.locator(f".piece[data-job={share}]")).to_have_attribute(
        "data-tip", re.compile("20 GB of GPU 0")
    )


def test_recorded_machines_are_drawn_whole_with_nothing_overlapping(tab, daemon):
    needs.shared("topologies")
    for node in daemon.resources()["nodes"]:
        if node["name"] in RECORDED:
            card = tab.open(f"map?node={node['name']}").get_by_role("article", name=node["name"])
            parts = card.locator(".core > rect, .gpu > rect")
            expect(parts).to_have_count(node["cores"]["total"] + len(node["gpus"]))
            boxes = parts.evaluate_all(
                "all => all.map(e => e.getBBox()).map(b => [b.x, b.y, b.width, b.height])"
            )
            for index, (x, y, width, height) in enumerate(boxes):
                for x2, y2, width2, height2 in boxes[:index]:
                    assert not (-width < x - x2 < width2 and -height < y - y2 < height2), node
            if node["name"] == "dgx2":
                expect(card.locator(".fabric")).to_contain_text("NVLink between every pair")


def test_the_heat_map_opens_and_drains_a_node_by_keyboard(tab, daemon):
    page = tab.open("jobs")
    expect(region(page, "Jobs")).to_be_visible()
    page.keyboard.press("1")
    expect(page.locator("canvas")).to_be_visible()
    page.get_by_role("link", name="In detail").focus()
    page.keyboard.press("Tab")
    readout = page.locator(".readout")
    eventually(lambda: page.keyboard.press("ArrowRight") or "cpu0" in readout.inner_text())
    page.keyboard.press("Enter")
    expect(readout).to_contain_text("0 of 4 cores in use")
    expect(page.get_by_role("article", name="cpu0")).to_be_visible()
    colour = """canvas => {
        const [x, y] = document.querySelector(".cursor").style.translate.match(/\\d+/g);
        return canvas.getContext("2d").getImageData(+x + 2, +y + 2, 1, 1).data.join();
    }"""
    idle = page.locator("canvas").evaluate(colour)
    assert idle == "236,239,241,255"

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.keyboard.insert_text(HOSTILE)
    page.keyboard.press("Enter")

    expect(region(page, "Out of service")).to_contain_text(f"cpu0drained{HOSTILE}")
    assert page.locator("canvas").evaluate(colour) != idle
    expect(button(page, "Undrain")).to_be_focused()  # through all those updates
    page.keyboard.press("Enter")
    expect(region(page, "Out of service")).to_have_count(0)
    button(page, "Switch to the dark theme").click()
    assert page.locator("canvas").evaluate(colour) == "35,42,47,255"
    button(page, "Switch to the light theme").click()


def test_a_jobs_name_and_live_output_stay_text_until_it_is_canceled(tab, daemon, tmp_path):
    script = f"echo '{HOSTILE}'; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    script += r"; printf '1%%\r\033[1m99%%\033[0m\n'; echo trouble >&2; sleep 600"
    job = daemon.submit(shell(script, name=HOSTILE, gpus=1), tag=HOSTILE)["id"]
    for route in "map?node=gpu0", "timeline", "jobs", f"jobs/{job}":
        page = tab.open(route)
        expect(page).to_have_title(re.compile(HOSTILE[:8] if "/" in route else route[1:3]))
        expect(page.locator("main bdi", has_text=HOSTILE).first).to_be_visible()
        expect(page.locator("main img, main script")).to_have_count(0)

    expect(page.locator(".output")).to_have_text(HOSTILE)
    (tmp_path / "go").touch()
    expect(page.locator(".output")).to_have_text(f"{HOSTILE}\n99%")
    button(page, "stderr").click()
    expect(page.locator(".output")).to_have_text("trouble")
    expect(region(page, "Usage")).to_contain_text("Peak memory")

    button(page, "Cancel").click()
    button(page, "Cancel the job").click()
    expect(page.locator(".job-head .state")).to_have_text("Canceled")
    expect(region(page, "Event log")).to_contain_text('type="cancel"')
    expect(region(page, "Placement").locator(".gpu.held")).to_have_count(1)


def test_a_kept_file_is_listed_as_text_and_saved_without_being_shown(tab, daemon):
    name = HOSTILE.partition("</")[0] + "#?.html"
    short = {"command": ["true"], "scratch": True, "files": {f"a/{name}": HOSTILE}, "keep": ["a"]}
    page = tab.open(f"jobs/{daemon.wait(daemon.submit(short))['id']}")
    expect(region(page, "Kept files")).to_contain_text(f"a/{name}")

    with page.expect_download() as saving:
        button(page, f"Download a/{name}").click()

    assert saving.value.path().read_text() == HOSTILE
    expect(page.locator("main img, main script")).to_have_count(0)


def test_the_list_filters_and_pages(tab, daemon):
    bulk = {"jobspec": sleeper("sweep"), "copies": 60}
    ids = daemon.http.post("/v1/jobs/bulk?urgency=0", json=bulk).json()["ids"]
    daemon.submit(sleeper("other", queue="any"), urgency=0)
    page = tab.open("jobs?state=pending")
    shown = page.locator("table.jobs td:first-child")
    expect(region(page, "Queues").get_by_role("row", name="main")).to_contain_text("60")

    page.keyboard.press("/")
    page.keyboard.type("sweep\n")
    expect(shown).to_have_text(ids[:9:-1])
    button(page, "Older").click()
    expect(shown).to_have_text(ids[9::-1])
    button(page, "Newer").click()
    expect(shown).to_have_text(ids[:9:-1])
    wide = page.viewport_size
    page.set_viewport_size({"width": 400, "height": 900})
    reason = page.locator("td.account").first.bounding_box()
    page.set_viewport_size(wide)
    assert reason["x"] + reason["width"] <= 400
    daemon.http.post("/v1/jobs/cancel", json={"ids": ids})
    expect(region(page, "Jobs")).to_contain_text("No job matches")


def test_a_job_shows_its_instance_dependencies_group_and_attempts(tab, daemon):
    owner = daemon.submit(build(SLEEP, cores=8, nested=True))["id"]
    eventually(lambda: daemon.job(owner)["state"] == "RUN")
    inner = daemon.submit(sleeper("inner", cores=3), instance=owner)["id"]
    bulk = {"jobspec": sleeper("pair", dependencies=[f"afterok:{owner}"]), "copies": 2}
    one, other = daemon.http.post("/v1/jobs/bulk", json=bulk | {"together": True}).json()["ids"]
    flaky = daemon.wait(daemon.submit(shell("exit 3", retries=1)))["id"]

    page = tab.open(f"jobs/{flaky}")
    expect(region(page, "Attempts").locator(".state")).to_have_text(["Failed"] * 2)
    tab.open(f"jobs/{one}")
    expect(region(page, "Details")).to_contain_text(f"Depends onafterok {owner}Starts with{other}")
    page.locator(".verdict").get_by_role("link", name=owner).click()
    expect(region(page, "Nested jobs")).to_contain_text(inner)
    expect(page.locator(f".core[data-job={inner}]")).to_have_count(3)
    expect(page.locator(".core.lent")).to_have_count(5)
    page.get_by_role("link", name="Open its instance").click()
    expect(region(page, "Totals")).to_contain_text("Cores in use3 of 8")
    expect(page.locator(".core")).to_have_count(8)
    daemon.cancel(owner)
    expect(page.locator("main")).to_contain_text("has no instance: it is not running")


def test_the_form_checks_as_one_types_and_submits(tab, daemon):
    page = tab.open("submit")
    outlook = page.locator("#outlook")
    page.get_by_label("Command").fill("echo $CUDA_VISIBLE_DEVICES")
    page.get_by_label("Memory").press_sequentially("lots")
    expect(outlook).to_contain_text("Memory: ")
    expect(button(page, "Submit")).to_be_disabled()
    page.get_by_label("Memory").clear()
    page.get_by_label("GPUs", exact=True).fill("5")
    expect(outlook).to_contain_text("It can never run here")
    page.get_by_label("GPUs", exact=True).fill("2")
    expect(outlook).to_contain_text("It would start now1 core, 2 GPUs on gpu0")
    expect(page.locator(".gpu.draft")).to_have_count(2)

    button(page, "Jobspec").click()
    editor = page.get_by_role("textbox", name="Jobspec")
    text = editor.input_value()
    line = text[: text.index("count: 2")].count("\n") + 1
    editor.fill(text.replace("count: 2", "count: -2"))
    expect(outlook).to_contain_text(f"Line {line} /resources/0/with/1/count")
    editor.fill(text)
    expect(outlook).to_contain_text("It would start now")
    editor.press("Control+Enter")

    expect(page.locator(".output")).to_have_text("0,1")
    assert len(daemon.jobs(name="echo")) == 1


def test_users_and_readers_get_only_what_is_theirs(tab, daemon):
    job = daemon.submit(shell("echo confidential; sleep 600"))["id"]
    tab.sign_in(token_for(daemon, "user"))
    page = tab.open(f"jobs/{job}")
    expect(region(page, "Output")).to_contain_text("and admins may see")
    expect(page.locator(".core.held")).to_have_count(1)
    expect(button(page, "Cancel")).to_have_count(0)
    assert "confidential" not in page.content()

    own = {"json": sleeper("my-own"), "headers": {"Authorization": f"Bearer {tab.token}"}}
    daemon.http.post("/v1/jobs?urgency=0", **own)
    daemon.http.post("/v1/jobs/bulk?urgency=0", json={"jobspec": sleeper("newer"), "copies": 5})
    expect(region(tab.open("map"), "Waiting").locator("li").first).to_contain_text("my-own")

    tab.sign_in(token_for(daemon, "read-only"))
    tab.open("submit")
    expect(page.locator("#outlook")).to_contain_text("It would start now")
    expect(region(page, "New job")).to_contain_text("This token is read-only.")

    daemon.http.delete(f"/v1/tokens/{daemon.get('/v1/tokens').json()['tokens'][-1]['id']}")
    tab.open("map")
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    expect(page.get_by_label("Token")).to_be_visible()


def test_it_says_when_the_daemon_is_gone_and_catches_up_by_itself(tab, daemon):
    page = tab.open("jobs?state=active")
    before = daemon.submit(sleeper("before"))["id"]
    expect(region(page, "Jobs")).to_contain_text(before)

    daemon.stop()
    expect(page.get_by_role("alert")).to_contain_text("The daemon does not answer")
    expect(region(page, "Jobs")).to_contain_text(before)
    after = daemon.start().submit(sleeper("after"))["id"]

    expect(region(page, "Jobs")).to_contain_text(after)
    expect(page.locator(".connection")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_the_docs_list_every_route_and_call_one_with_the_pages_token(tab, daemon):
    """The fixture fails it for a request to another origin, or a breach of the security policy."""
    page, paths = tab.page, daemon.get("/openapi.json").json()["paths"]
    page.get_by_role("link", name="API").click()
    tab.token = None  # The next test must go back.
    expect(page.locator(".opblock")).to_have_count(sum(map(len, paths.values())))

    for operation, shown in ("users-whoami", '"role": "admin"'), ("jobs-fit_jobs", '"fits": true'):
        route = page.locator(f"#operations-{operation}")
        route.locator(".opblock-summary-control").click()
        button(route, "Execute").click()
        expect(route.locator(".live-responses-table")).to_contain_text(shown)


def test_a_jobs_page_says_where_its_ports_are(tab, daemon):
    job = daemon.submit(sleeper("server", ports=["web"]))["id"]
    web = eventually(lambda: daemon.job(job)["ports"])["web"]

    details = region(tab.open(f"jobs/{job}"), "Details")

    expect(details).to_contain_text(f"web at {web['node']}:{web['port']}")
