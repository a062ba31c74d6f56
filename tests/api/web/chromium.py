"""The Chromium on PATH, driven by Playwright."""

from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def chromium_page(program):
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program, args=_FLAGS)) as browser,
    ):
        yield browser.new_page(viewport={"width": 1440, "height": 900})
