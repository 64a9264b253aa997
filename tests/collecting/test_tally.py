"""Counting calls in files."""

import shutil

from numdiff.collecting.tally import TallyWriter, read_tally


def test_counts_add_up_over_many_files_and_processes(tmp_path):
    names = [f"aten.é{number}" * (1 + number % 7) for number in range(3000)] + ["x" * 100_000]
    for writer in (TallyWriter(tmp_path), TallyWriter(tmp_path)):
        for count, name in enumerate(names, 1):
            writer.add("call", name)
            writer.add("call", name, count=count - 1)
    tally = read_tally(tmp_path)
    assert tally.calls == {name: 2 * count for count, name in enumerate(names, 1)} and not tally.unseen


def test_calls_that_there_is_no_room_to_count_are_named(tmp_path):
    (spool := tmp_path / "spool").mkdir()
    writer = TallyWriter(spool)
    writer.add("call", "aten.mm")
    moved = shutil.move(spool, tmp_path / "moved")
    writer.add("call", "x" * 100_000)
    writer.add("call", "aten.mm")
    tally = read_tally(moved)
    assert tally.calls == {"aten.mm": 2}
    assert [each.partition(":")[0] for each in tally.unseen] == ["calls that could not be counted"]
