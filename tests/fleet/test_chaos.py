from tests.fleet import chaos


def test_agents_in_namespaces_lose_repeat_and_double_book_nothing(tmp_path):
    kinds = "cut_power", "partition", "partition_for_long"
    faults, tally = chaos.run(tmp_path, len(kinds), seed=1, kinds=kinds)
    assert faults == []
    assert tally["jobs completed"] and all(tally[kind] for kind in kinds)


def test_the_check_sees_a_task_that_outlives_its_grant():
    jobs = {id: {"placement": [{"node": "a", "cores": "0-3", "gpus": []}]} for id in "12"}
    trace = [("begin", "1", "a"), ("begin", "2", "a"), ("beat", "1", "a")]
    assert list(chaos.double_bookings(jobs, trace)) == ["1 was still running when 2 began on a"]
