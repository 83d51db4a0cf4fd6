"""Everything that the two studies assume. None of it is fitted to the papers' results."""

from dataclasses import dataclass, field

from laggard.schema.wording import counted

MINUTE_S, HOUR_S, DAY_S = 60.0, 3600.0, 86400.0

JOBS, NODES_PER_JOB, SPARES, GPUS_PER_NODE = 4, 64, 12, 8
RANKS = NODES_PER_JOB * GPUS_PER_NODE
JOB = {"tp": 8, "pp": 2, "parameters_b": 70, "microbatches": 16, "sequence_length": 4096}
PEAK_TFLOPS = 1000
CASES_PER_KIND = 5

# Per 1,000 node-days. Meta reports 2.3 to 6.5 failures; the other two are our own guesses.
FAILURES, LASTING_SLOWDOWNS, PASSING_SLOWDOWNS = 4.0, 2.0, 2.0
SOFTWARE_FAILURES_PER_JOB_DAY = 1 / 14
# Our own guess: debugger pauses, long evaluations, suspensions, storage timeouts and the like.
ORDINARY_EVENTS_PER_JOB_DAY = 1 / 7
# MegaScale finds about 0.5% of machines always about 10% slow.
SLOW_FROM_THE_START = 0.005
# Greyhound's compute transients.
PASSING_S, PASSING_FACTOR = 10 * MINUTE_S, 1.2
COMPUTE_FACTORS, WIRE_FACTORS = (1.05, 1.5), (1.5, 4.0)
# This share of failures comes and goes: the mean time until it strikes again in a job, and under stress.
FLAKY_SHARE, FLAKY_IN_JOB_S, FLAKY_IN_SWEEP_S = 0.3, 12 * HOUR_S, HOUR_S

REPAIRS_S = {"reset the GPUs": 10 * MINUTE_S, "reboot": 20 * MINUTE_S, "reimage": 2 * HOUR_S}
CURED_BY = (0.35, 0.3, 0.15, 0.2)
"""The share of faults that each repair is the first to cure. The rest need new parts."""
NEW_PARTS_S = 48 * HOUR_S

# PyTorch's default timeout for NCCL, and the time for a launcher to end the other ranks after a crash.
TIMEOUT_S, TEARDOWN_S = 10 * MINUTE_S, MINUTE_S


@dataclass(frozen=True)
class People:
    """They are always on call, and always find the right node."""

    hang_s: float = 90 * MINUTE_S
    crash_s: float = 30 * MINUTE_S
    notices_slowdown: float = 1.2
    notices_after_s: float = 12 * HOUR_S
    slowdown_s: float = 4 * HOUR_S
    manual_task_s: float = 30 * MINUTE_S
    """For a held or retired node, or the breaker."""
    manual_wait_s: float = 2 * HOUR_S


@dataclass(frozen=True)
class Conditions:
    """The assumptions that a study varies."""

    people: People = field(default_factory=People)
    checkpoint_s: float = 30 * MINUTE_S
    restart_s: float = 10 * MINUTE_S
    lasting_share: float = 1
    """Of the lasting slowdowns, that happen."""


FAST_PEOPLE = People(hang_s=15 * MINUTE_S, crash_s=5 * MINUTE_S)


def _minutes(*seconds: float) -> str:
    return " / ".join(f"{each / MINUTE_S:g}" for each in seconds) + " min"


def costs() -> str:
    usual, people = Conditions(), People()
    return (
        f"Assumed costs: a checkpoint every {_minutes(usual.checkpoint_s)} of work, free of charge; a "
        f"restart takes {_minutes(usual.restart_s)}; a hang times out after {_minutes(TIMEOUT_S)}, and a "
        "crashed job ends "
        f"after {_minutes(TEARDOWN_S)}; a person needs {_minutes(people.hang_s, people.crash_s)} to "
        f"diagnose a hang / crash, and is always right; the repairs take {_minutes(*REPAIRS_S.values())} "
        f"and cure {' / '.join(f'{share:.0%}' for share in CURED_BY[:-1])} of faults, and new parts take "
        f"{NEW_PARTS_S / HOUR_S:g} h; a held node or a tripped breaker waits "
        f"{_minutes(people.manual_wait_s)} for {_minutes(people.manual_task_s)} of a person's time."
    )


def shortcuts(cases_per_kind: int) -> str:
    return (
        "Each fault is emulated alone, for up to half an hour, and the detectors' last word on it stands "
        "while it lasts. In one run, faults that are exactly alike share "
        f"{counted(cases_per_kind, 'emulation')}. The "
        "detectors never see the quiet time in between, so false alarms are undercounted: `laggard evaluate` "
        "measures those."
    )


def failures() -> str:
    return (
        f"Assumed failures: {FAILURES:g} per 1,000 node-days, of which {FLAKY_SHARE:.0%} come and go (again "
        f"after {FLAKY_IN_JOB_S / HOUR_S:g} h in a job, or {FLAKY_IN_SWEEP_S / HOUR_S:g} h under stress, on "
        f"average), and one from software per job every {1 / SOFTWARE_FAILURES_PER_JOB_DAY:g} days."
    )


def ordinary_events() -> str:
    return (
        f"Assumed ordinary events, one per job every {1 / ORDINARY_EVENTS_PER_JOB_DAY:g} days: a rank is "
        "stopped for 25 s or blocks for 70 s, one rank evaluates for 11 min, the job is suspended for "
        "15 min, a clock jumps, or a rank dies of a storage timeout, a bug, a device-side assert or a lack "
        "of memory. The time of a pause itself is not counted."
    )


def slowdowns() -> str:
    people = People()
    return (
        f"Assumed slowdowns, per 1,000 node-days: {LASTING_SLOWDOWNS:g} that last ({COMPUTE_FACTORS[0]}x to "
        f"{COMPUTE_FACTORS[1]}x in compute, or {WIRE_FACTORS[0]}x to {WIRE_FACTORS[1]:g}x on the wire), and "
        f"{PASSING_SLOWDOWNS:g} that pass ({PASSING_FACTOR}x for {_minutes(PASSING_S)} on average); "
        f"{SLOW_FROM_THE_START:.1%} of nodes start slow. A person notices a job at "
        f"{people.notices_slowdown}x after {people.notices_after_s / HOUR_S:g} h, and finds its node in "
        f"{people.slowdown_s / HOUR_S:g} h."
    )
