"""Receipts for output, across a crash at each step."""

from skerry.scheduler.fleet.receipts import Receipts
from skerry.scheduler.node.interface import PartKey
from skerry.scheduler.node.output import kept_path

ONE, OTHER = PartKey(2**63 + 7, 1, 1), PartKey(2**63 + 7, 1, 2)
LIMIT = 1 << 20


def reopened(state):
    receipts = Receipts(state)
    receipts.keep_only({ONE, OTHER})
    return receipts


def test_a_crash_anywhere_in_an_append_loses_and_repeats_no_byte(tmp_path):
    for written in range(len(b"same\n") + 1):
        (state := tmp_path / str(written)).mkdir()
        receipts, file = reopened(state), kept_path(state, ONE.job, "stdout")
        for part in ONE, OTHER, ONE:
            receipts.append(part, 0, b"same\n", LIMIT)
        receipts.close()
        file.write_bytes(file.read_bytes()[: 10 + written])

        receipts = reopened(state)
        assert (receipts.offsets(ONE), receipts.offsets(OTHER)) == ([5 + written, 0], [5, 0])
        # These bytes now lie where the last receipt pointed, and must not pass for its own.
        receipts.append(OTHER, 0, b"same\n", LIMIT)
        receipts.close()
        with (state / "output-receipts").open("ab") as torn:
            torn.write(b"\1\2\3")

        receipts = reopened(state)
        assert (receipts.offsets(ONE), receipts.offsets(OTHER)) == ([5 + written, 0], [10, 0])
        receipts.close()
