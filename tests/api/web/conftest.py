"""One daemon, one proxy in front of it and one browser tab, for all the tests of the page."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests import needs
from tests.api.web.chromium import chromium_page
from tests.api.web.proxy import proxy_to
from tests.daemon import EXAMPLES, GPU_NODE, Daemon

RECORDED = {
    "lassen": "lassen_power9_4v100_isolated_cuda_nvml.v2.xml",
    "dgx2": "dgx2_16v100_nvswitch.v3.xml",
    "tuolumne": "tuolumne_4mi300a_cpx_24gpus.v2.xml",
    "xe8640": "xe8640_4h100_cuda_nvml_opencl.v2.xml",
    "uv2000": "uv2000_disallowed.v3.xml",
}
# Jobs go to gpu0 unless they name a queue. There are enough nodes for a heat map.
_CONFIG = f"""
[queues.main]
default = true
requires = ["main"]
[queues.any]
[pools]
licence = 10

[[node]]
hosts = "gpu0"
topology = "{GPU_NODE}"
properties = ["main"]
[[node]]
hosts = "mig0"
topology = "{EXAMPLES}/topologies/mig-node.json"
[[node]]
hosts = "cpu[0-15]"
cores = 4
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory, config = tmp_path_factory.mktemp("daemon"), _CONFIG
    for name, file in RECORDED.items():
        if (path := needs.SHARED_DATA / "topologies" / file).exists():
            config += f'[[node]]\nhosts = "{name}"\ntopology = "{path}"\n'
    (directory / "skerry.toml").write_text(config)
    with closing(Daemon(directory, ["--config", directory / "skerry.toml"]).start()) as daemon:
        yield daemon


class Tab:
    def __init__(self, page, url):
        self.page, self.url, self.faults, self.token = page, url, [], None
        page.on("request", self._check_request)
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("console", self._check_message)
        page.on("dialog", lambda dialog: self.faults.append(dialog.message) or dialog.dismiss())

    def sign_in(self, token):
        if token != self.token:
            self.page.goto(f"{self.url}#token={token}")
            self.page.wait_for_function("t => Object.values(sessionStorage).includes(t)", arg=token)
            expect(self.page.locator(".connection")).to_have_text("Live")
            self.token = token

    def open(self, route):
        self.page.evaluate("route => { location.hash = route }", f"#/{route}")
        return self.page

    def _check_request(self, request):
        if not request.url.startswith(self.url) or (self.token and self.token in request.url):
            self.faults.append(f"a request for {request.url}")

    def _check_message(self, message):
        """Breaches of the security policy are logged here. So is every refused request."""
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.faults.append(message.text)


@pytest.fixture(scope="module")
def _tab(daemon):
    expect.set_options(timeout=40_000)
    with proxy_to(daemon.port) as url, chromium_page(needs.program("chromium")) as page:
        yield Tab(page, url)


@pytest.fixture
def tab(_tab, daemon):
    """Signed in as the owner, with no job active. Nothing may go wrong in it, or leave it."""
    _tab.sign_in(daemon.token)
    _tab.faults.clear()
    yield _tab
    daemon.cancel_all()
    assert _tab.faults == []
