"""`doctor`, which prints the findings of `skerry.api.doctor`."""

import argparse
from collections import Counter
from collections.abc import Iterator

from skerry.api.cli import serve_options
from skerry.api.cli.render.screen import BOLD, GREEN, RED, YELLOW, Screen, Span, prose
from skerry.api.doctor import Finding, checks
from skerry.api.text import arguments, counted
from skerry.api.text.arguments import Option, command

_STYLES = {"ok": GREEN, "note": BOLD, "warning": YELLOW, "problem": RED}


@command(
    serve_options.CONFIG,
    *serve_options.some("state", "reserve-cpus", "use-isolated", "containment"),
    Option("--strict", "exit with 1 on a warning too, and not only on a problem"),
    Option("--json", "print JSON"),
)
def doctor(args: argparse.Namespace) -> int:
    findings = list(checks.examine(serve_options.settings_from(args), args.url))
    counts = Counter(finding.status for finding in findings)
    is_well = not counts["problem"] and not (args.strict and counts["warning"])
    if args.json:
        arguments.print_json({"ok": is_well, "findings": [each._asdict() for each in findings]})
    else:
        print(*_lines(findings, Screen.of_stdout()), sep="\n")
        print(f"\n{counted(counts['problem'], 'problem')}, {counted(counts['warning'], 'warning')}")
    return 0 if is_well else 1


def _lines(findings: list[Finding], screen: Screen) -> Iterator[str]:
    for check, status, message, advice in findings:
        label = f"{status:8} {check:10} "
        first, *rest = screen.flow(prose(message), " " * len(label))
        yield screen.paint(Span(label, _STYLES[status])) + first[len(label) :]
        yield from rest
        if advice:
            yield from screen.flow(prose(advice), "-> ".rjust(len(label) + 3))
