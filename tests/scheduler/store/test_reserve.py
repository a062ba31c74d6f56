"""The space that is allocated to the write-ahead log, which nobody else can take."""

import shutil
from contextlib import closing
from functools import partial

import pytest

from skerry.scheduler.store.database import open_database
from tests.disks import fill, small_disk


def add_rows(database, name, count):
    for number in range(count):
        sql, row = "INSERT INTO settings VALUES (?, zeroblob(5000))", (f"{name}{number}",)
        database.transact(partial(database.execute, sql, row), may_use_reserve=False)


def names(database):
    return [name for (name,) in database.execute("SELECT name FROM settings")]


@pytest.mark.parametrize("reopened", [False, True], ids=["open", "after a stop"])
def test_commits_go_on_although_all_space_that_is_freed_is_taken_at_once(tmp_path, reopened):
    with small_disk(tmp_path / "disk", "size=32m") as disk:
        database = open_database(disk / "skerry.db")
        assert database.reserve.refill(0)
        if reopened:
            database.close()
        (disk / "reserve").unlink()
        fill(disk / "flood")
        if reopened:
            database = open_database(disk / "skerry.db")

        with closing(database):
            for batch in range(10):
                assert not database.reserve.refill(database.log_path.stat().st_size)
                fill(disk / "flood")
                add_rows(database, f"{batch}-", 10)

        with closing(open_database(disk / "skerry.db")) as database:
            assert len(names(database)) == 100


def test_the_log_that_a_stop_keeps_adds_nothing_to_a_database_that_is_put_back(tmp_path, caplog):
    path = tmp_path / "skerry.db"
    with closing(open_database(path)) as database:
        add_rows(database, "earlier", 1)
    shutil.copy(path, tmp_path / "copy")
    with closing(open_database(path)) as database:
        add_rows(database, "later", 20)
    assert (tmp_path / "reserve.log").exists()
    shutil.copy(tmp_path / "copy", path)

    with closing(open_database(path)) as database:
        assert names(database) == ["earlier0"]
        assert database.execute("PRAGMA integrity_check").fetchone()[0] == "ok"
    assert not caplog.text
