"""The page's frames at 4,608 busy nodes, and its cost to the daemon: python -m benchmarks.page"""

import os
import shutil
import statistics
import sys
import time
from pathlib import Path

from playwright.sync_api import Page

from benchmarks.rig import GPU_NODE, TOKEN, Daemon, serving
from skerry.jobspec.builder import build
from tests.api.web.chromium import chromium_page

NODES = 4608
SECONDS = float(sys.argv[1]) if sys.argv[1:] else 30.0  # for each measurement
ENDING_A_SECOND = 100

# The pointer sweeps the heat map, a step a frame, while readings arrive and are painted.
_FRAMES = """async (seconds) => {
    const canvas = document.querySelector("canvas"), box = canvas.getBoundingClientRect();
    const times = [await new Promise(requestAnimationFrame)];
    for (let step = 0; times.at(-1) - times[0] < 1000 * seconds; step++) {
        const at = {clientX: box.x + step * 7 % box.width, clientY: box.y + step % box.height};
        canvas.dispatchEvent(new PointerEvent("pointermove", at));
        times.push(await new Promise(requestAnimationFrame));
    }
    return times.slice(1).map((time, index) => time - times[index]);
}"""


def fill(daemon: Daemon) -> None:
    """A job on every GPU. They end at an even rate, and waiting ones take their places."""
    rounds = 4 * NODES // ENDING_A_SECOND + 1
    for seconds in range(1, rounds + 1):
        daemon.submit_copies(build(["simulate"], gpus=1, duration=seconds), ENDING_A_SECOND)
    waiting = int(ENDING_A_SECOND * (6 * SECONDS + 120))
    daemon.submit_copies(build(["simulate"], gpus=1, duration=rounds), waiting)


def busy_percent(daemon: Daemon, page: Page) -> float:
    def cpu_seconds() -> float:
        fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    used, start = cpu_seconds(), time.perf_counter()
    page.wait_for_timeout(1000 * SECONDS)
    return 100 * (cpu_seconds() - used) / (time.perf_counter() - start)


def frame_times(page: Page) -> str:
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})
    frames = sorted(page.evaluate(_FRAMES, SECONDS / 2))
    spent = {
        each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]
    }
    tools.detach()
    return (
        f"median {statistics.median(frames):.1f} ms, 99th percentile "
        f"{frames[int(0.99 * len(frames))]:.0f} ms, longest {frames[-1]:.0f} ms; "
        f"{1000 * spent['TaskDuration'] / len(frames):.1f} ms of the page's own CPU in each"
    )


def measure(daemon: Daemon, page: Page) -> None:
    fill(daemon)
    page.wait_for_timeout(3000)
    print(f"no page: the daemon takes {busy_percent(daemon, page):.1f}% of a core", flush=True)
    page.set_content("<canvas></canvas>")
    print(f"frames of an empty page: {frame_times(page)}")
    readings = []
    page.on("request", lambda request: readings.append(1) if "ui/map" in request.url else None)
    start = time.perf_counter()
    page.goto(f"http://127.0.0.1:{daemon.port}/#token={TOKEN}")
    page.wait_for_selector("canvas")
    print(f"the map appears after {time.perf_counter() - start:.2f} s")
    print(f"frames of the map: {frame_times(page)}")
    for view in "map", "jobs", "timeline":
        page.evaluate("view => { location.hash = `#/${view}` }", view)
        page.wait_for_timeout(1000)
        readings.clear()
        busy = busy_percent(daemon, page)
        print(
            f"{view}: {busy:.1f}% of a core; {len(readings)} readings in {SECONDS:g} s", flush=True
        )


if __name__ == "__main__":
    with (
        serving("--topology", GPU_NODE, "--nodes", NODES, "--exec", "none") as served,
        chromium_page(shutil.which("chromium")) as tab,
    ):
        measure(served, tab)
