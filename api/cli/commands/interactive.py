"""The commands that reach into a running job: `attach`, `exec` and `forward`."""

import argparse
import os
import signal

from skerry.api.cli import stdin, survive_warning_signals
from skerry.api.cli.attach import STDERR, STDOUT, writer_to
from skerry.api.cli.attach import attach as attach_to_output
from skerry.api.cli.terminal import DetachedError, Terminal
from skerry.api.client.channel import Channel, exit_code, running_attempt
from skerry.api.client.forwarding import Forwarding
from skerry.api.client.rest import RestClient
from skerry.api.submit.submitter import options_of
from skerry.api.text import job_text, say
from skerry.api.text.arguments import JOB, Option, command, command_words, whole_number
from skerry.scheduler.node.shepherd.channel import Signal

_PASSED_ON = signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP


@command(JOB)
def attach(args: argparse.Namespace) -> int:
    survive_warning_signals()
    return join(RestClient(args.url, on_outage=say), args.id)


def join(client: RestClient, job_id: str, explain: bool = True) -> int:
    """Attach to the job's terminal, or else to its output, and return its exit code."""
    if not options_of(client.jobspec(job_id)).get("pty"):
        return attach_to_output(client, job_id, explain)
    job = client.job(job_id)
    with Terminal(can_end=False) as terminal:
        first = max(job["attempt"] + job_text.is_pending(job), 1)
        return terminal.attach(client, job_id, first, offset=None)


@command(
    Option("--node NAME", "one of the job's (default: its first)"),
    Option("--pty", "give the command a terminal"),
    JOB,
    command_words("%(prog)s [--node NAME] [--pty] ID -- COMMAND..."),
)
def exec(args: argparse.Namespace) -> int:
    words = args.command[args.command[:1] == ["--"] :]
    if not words or words[0].startswith("-"):
        args.usage_error("give the options, the job's id, and then the command")
    client = RestClient(args.url, on_outage=say)
    attempt, opening = running_attempt(client, args.id), {"command": words, "node": args.node}
    if args.pty:
        try:
            with Terminal(can_end=True) as terminal:
                term = os.environ.get("TERM", "")
                return exit_code(terminal.join(client, args.id, attempt, term=term, **opening))
        except DetachedError:
            say("left the command, which ends it; the job goes on")
            return 128 + signal.SIGHUP
    channel = Channel(client, args.id, attempt, on_note=say, **opening)

    def pass_on(number: int, _frame: object) -> None:
        """A second one ends the command, and does not wait for it."""
        signal.signal(number, signal.default_int_handler)
        channel.post(Signal(number))

    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    writers = {fd: writer_to(fd) for fd in (STDOUT, STDERR)}
    source = stdin.source_or_empty()
    return exit_code(channel.carry(source, lambda stream, data: writers[stream](data)))


@command(
    JOB,
    Option("name NAME", "as given to --port (default: the job's only one)", nargs="?"),
    Option("--local PORT", "on 127.0.0.1 (default: any that is free)", whole_number, default=0),
)
def forward(args: argparse.Namespace) -> None:
    client = RestClient(args.url, on_outage=say)
    if job_text.is_pending(job := client.job(args.id)):
        say(job_text.sentence(job))
    with Forwarding(client, args.id, args.name, args.local, say) as forwarding:
        print(f"http://127.0.0.1:{forwarding.port}", flush=True)
        say(f"this leads to the port {forwarding.name} of {args.id}, until it ends or Ctrl-C")
        say(job_text.sentence(client.wait(args.id)))
