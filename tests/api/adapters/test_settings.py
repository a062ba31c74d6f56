"""Values as the tools hand them over."""

import subprocess

import pytest

from skerry.api.adapters import common
from skerry.jobspec import SkerryError, template


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(unset, 0) for unset in (None, "", 0)],
        *[(minutes, 1800) for minutes in (30, "30", " 30 ", "3e1", "00:30:00", "0.5h")],
        ("2-01:00:30", 176430),
        ("1-12:00", 129600),
        ("inf", float("inf")),
    ],
)
def test_a_time_limit_is_read_in_each_of_its_forms(value, seconds):
    assert common.walltime(value) == seconds


@pytest.mark.parametrize("value", ["soon", "-5", "30:00", "1:2:3:4", "$(TIME)", " "])
def test_a_time_limit_that_is_unclear_is_refused(value):
    with pytest.raises(SkerryError, match=r"is not a time limit|could mean"):
        common.walltime(value)


def test_a_count_may_have_become_text():
    assert [common.count("procs", v) for v in (4, "4", "4.0", "1e3", "")] == [4, 4, 4, 1000, None]
    for value in "1.5", -1, "many", "nan", "inf", True:
        with pytest.raises(SkerryError, match="procs: expected a whole number"):
            common.count("procs", value)


def test_words_that_look_like_tags_reach_the_program_as_written():
    words = ["{{id}}", "{{{name}}}", "it's {{tmpdir}} $HOME", "{", ""]

    command = common.literal(["printf", "%s\n", *words])

    assert not any(template.tags(word) for word in command)
    assert subprocess.check_output(command, text=True).splitlines() == words
