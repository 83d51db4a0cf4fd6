"""Which differences between stacks count for the job, and which line is named."""

import pytest

from laggard.detectors.stacks import profiles, standstill
from laggard.detectors.stacks.frames import frames_of
from laggard.detectors.stacks.profiles import Profile

MODULE = "torch/nn/modules/module.py:_call_impl:1787"
FORWARD = f"train.py:main:200;{MODULE};model.py:forward:40"
EXTRA_LINE = f"train.py:main:200;{MODULE};model.py:forward:44"
ALL_REDUCE = (
    "train.py:main:212;torch/distributed/c10d_logger.py:wrapper:83"
    ";torch/distributed/distributed_c10d.py:all_reduce:3007"
)
ITEM = "train.py:main:220"
LOG = "train.py:main:230;util/report.py:log_metrics:9;json/encoder.py:encode:200"
LOAD = "train.py:main:190;torch/utils/data/dataloader.py:__next__:741;data.py:__getitem__:30"
LOCK = "train.py:main:190;/home/u/data.py:wait_for_lock:88;/usr/lib/python3.11/threading.py:wait:327"
IN_LINEAR = f"{FORWARD};torch/nn/modules/linear.py:forward:134"


@pytest.mark.parametrize(
    ("own", "peers", "place", "differs", "same"),
    [
        ({FORWARD: 100}, {FORWARD: 200, ALL_REDUCE: 100}, "forward (model.py:40)", False, True),
        ({FORWARD: 100}, {FORWARD: 30, ALL_REDUCE: 270}, "forward (model.py:40)", False, True),
        (
            {FORWARD: 67, EXTRA_LINE: 33},
            {FORWARD: 200, ALL_REDUCE: 100},
            "forward (model.py:44)",
            False,
            False,
        ),
        ({EXTRA_LINE: 100}, {ALL_REDUCE: 300}, "forward (model.py:44)", False, False),
        ({FORWARD: 67, ITEM: 33}, {FORWARD: 200, ALL_REDUCE: 100}, "main (train.py:220)", False, False),
        ({ITEM: 290, FORWARD: 10}, {ITEM: 880, FORWARD: 20}, "", False, True),
        ({ITEM: 29, FORWARD: 1}, {ITEM: 88, FORWARD: 2}, "", False, False),
        ({ITEM: 290, LOG: 10}, {ITEM: 900}, "", False, True),
        ({FORWARD: 67, LOG: 33}, {FORWARD: 200, ALL_REDUCE: 100}, "log_metrics (report.py:9)", True, False),
        (
            {FORWARD: 60, LOAD: 40},
            {FORWARD: 180, LOAD: 20, ALL_REDUCE: 100},
            "__getitem__ (data.py:30)",
            True,
            False,
        ),
    ],
    ids=[
        "the same line for longer",
        "ten times as long",
        "another line of the same function",
        "a forward too quick to be sampled on the peers",
        "a line of the loop itself",
        "a slow GPU, waited for in the same call",
        "too few samples to tell",
        "a slow GPU and a small chore",
        "a function of its own",
        "a slow loader",
    ],
)
def test_a_rank_that_is_a_third_of_a_step_late(own, peers, place, differs, same):
    found = profiles.compare(Profile(own), Profile(peers), lateness=0.33)
    assert (found.place, found.differs, found.same) == (place, differs, same)
    assert place in found.sentence


def test_a_frameworks_way_to_a_model_that_is_too_quick_to_be_sampled_sets_no_rank_apart():
    stack = "train.py:main:200;site-packages/lightning/call.py:_call_strategy_hook:9;model.py:forward:44"
    found = profiles.compare(Profile({stack: 100}), Profile({ALL_REDUCE: 300}), lateness=0.9)
    assert (found.place, found.differs) == ("forward (model.py:44)", False)


def test_an_excess_spread_over_many_lines_names_their_function():
    lines = [f"train.py:main:230;report.py:plot:{line}" for line in range(10, 30)]
    own = Profile({FORWARD: 160} | dict.fromkeys(lines, 2))
    found = profiles.compare(own, Profile({FORWARD: 480, ALL_REDUCE: 120}), lateness=0.2)
    assert found.differs and found.place.startswith("plot (report.py:")


@pytest.mark.parametrize(
    ("stack", "place", "differs"),
    [
        (LOCK, "wait_for_lock (data.py:88)", True),
        (LOAD, "__getitem__ (data.py:30)", True),
        (EXTRA_LINE, "forward (model.py:44)", True),
        (f"train.py:main:240;train.py:evaluate:90;{MODULE}", "evaluate (train.py:90)", True),
        (FORWARD, "forward (model.py:40)", False),
        (IN_LINEAR, "forward (model.py:40)", False),
        (ALL_REDUCE, "all_reduce (train.py:212)", False),
    ],
)
def test_a_stuck_rank_among_ranks_that_wait(stack, place, differs):
    where = {ALL_REDUCE: [rank for rank in range(512) if rank != 331]}
    where.setdefault(stack, []).append(331)
    found = standstill.group(where, {331}, Profile({FORWARD: 600, ALL_REDUCE: 300, LOAD: 100}))
    assert found.sentence == (
        f"By the stacks, rank 331 is in {place}; 511 ranks wait in all_reduce (train.py:212)."
    )
    assert (found.differs, found.same) == (differs, not differs)
    assert [(group.count, len(group.ranks)) for group in found.groups] == [(1, 1), (511, 64)]


def test_a_stack_with_nothing_to_compare_it_with_decides_nothing():
    found = standstill.group({LOCK: [3]}, {3}, Profile({}))
    assert (found.place, found.differs, found.same) == ("wait_for_lock (data.py:88)", False, False)


@pytest.mark.parametrize(
    ("text", "place"),
    [("C:/a/b.py:f:3", "f (b.py:3)"), ("b.py:f", "f (b.py)"), ("main", "main"), ("b.py:f:x", "x (b.py:f)")],
)
def test_frames_from_other_tools_may_lack_parts(text, place):
    assert frames_of(text)[0].place() == place
