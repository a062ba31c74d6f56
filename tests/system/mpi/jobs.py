"""Jobs whose tasks speak PMI, or run under a daemon."""

from tests.scheduler.node.rig import python

_SPEAKER = """
import os, sys, time
fd, rank, size = (int(os.environ["PMI_" + name]) for name in ("FD", "RANK", "SIZE"))
replies = open(fd, encoding="latin-1", newline="\\n")
def send(line): os.write(fd, line.encode("latin-1") + b"\\n")
def ask(line): send(line); return replies.readline()[:-1]
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def init(): return ask("cmd=init pmi_version=1 pmi_subversion=1")
def put(key, value): return ask(f"cmd=put kvsname=x key={key} value={value}")
def get(key): return ask(f"cmd=get kvsname=x key={key}").partition("value=")[2]
def barrier(): assert ask("cmd=barrier_in") == "cmd=barrier_out rc=0"
"""


def speaker(source):
    """A command that runs the Python source, with the helpers above."""
    return python(_SPEAKER + source)


def exchanges_until(file):
    """Its tasks put, meet and get until the file exists, and say "busy" once well under way."""
    return speaker(f"""
init(); turn = 0
while not get(f"last-{{turn - 1}}"):
    put(f"{{turn}}-{{rank}}", rank)
    if not rank and os.path.exists("{file}"): put(f"last-{{turn}}", 1)
    barrier()
    assert [int(get(f"{{turn}}-{{n}}")) for n in range(size)] == list(range(size))
    turn += 1
    if turn == 20: say("busy")
    if turn > 2000: time.sleep(0.01)  # or a slow restart would let it fill the store
ask("cmd=finalize")""")


def jobspec(command, tasks, nodes=None, **options):
    """Its tasks are spread evenly over the nodes."""
    slot = {"type": "slot", "label": "task", "with": [{"type": "core", "count": 1}]}
    slots = slot | {"count": tasks // (nodes or 1)}
    return {
        "version": 1,
        "resources": [{"type": "node", "count": nodes, "with": [slots]} if nodes else slots],
        "tasks": [{"command": command, "slot": "task", "count": {"per_slot": 1}}],
        "attributes": {"system": {"duration": 0, "shell": {"options": options}}},
    }


def ending(job):
    return job["result"], job["exit_code"], job["reason"]["code"], job["reason"]["message"]
