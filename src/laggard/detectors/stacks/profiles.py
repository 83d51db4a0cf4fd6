"""Finds the function in which a slow rank spends its excess: a differential profile against its peers."""

import math
from collections import Counter
from collections.abc import Mapping

from laggard.detectors.stacks.difference import StackDifference
from laggard.detectors.stacks.frames import Frame, Stack, frames_of, most_telling, without_way_to_model
from laggard.schema.findings import Hotspot

# Hundreds of lines are tested at once.
_SIGNIFICANT_Z = 3.5
# A frame holds the excess if it has this much of the largest that any frame has.
_HOLDS = 0.6
# A rank may have a small chore and a slow GPU too. The chore must explain this much of its lateness.
_EXPLAINS = 0.4
# Peers are never in a function if their share of it is under this much of the rank's.
_NEVER = 0.02
# They spend their time on a line too if their share of it is over this much of the rank's.
_ALSO = 0.1
# With fewer samples, finding no difference proves nothing.
_ENOUGH_SAMPLES = 200
_HOTSPOTS = 6


class Profile:
    """The share of samples that pass through each line, and through each function as a whole."""

    def __init__(self, samples_by_stack: Mapping[str, int]) -> None:
        self.stacks = samples_by_stack
        self.total = sum(samples_by_stack.values())
        self.samples: Counter[Frame] = Counter()
        for folded, samples in samples_by_stack.items():
            frames = frames_of(folded)
            for frame in {*frames, *(frame.whole_function for frame in frames)}:
                self.samples[frame] += samples

    def share(self, frame: Frame) -> float:
        return self.samples[frame] / max(self.total, 1)


def compare(own: Profile, peers: Profile, lateness: float) -> StackDifference:
    """`lateness` is the share of a step by which the rank is behind its peers, or 0 if that is unknown."""
    excess = {frame: own.share(frame) - peers.share(frame) for frame in own.samples}
    significant = {frame: more for frame, more in excess.items() if _z(frame, own, peers) >= _SIGNIFICANT_Z}
    largest = max(significant.values(), default=0.0)
    if largest <= _EXPLAINS * lateness:
        # From the host, a slow GPU shows as a wait in the same call in which the peers wait for it.
        return StackDifference(same=min(own.total, peers.total) >= _ENOUGH_SAMPLES)

    holders = {frame for frame, more in significant.items() if more >= _HOLDS * largest}
    by_excess = sorted(own.stacks, key=lambda folded: (-_stack_excess(folded, own, peers), folded))
    path = next(filter(None, (_through(holders, frames_of(folded)) for folded in by_excess)))
    named = most_telling(path)
    is_loading = any(frame.loads_data for frame in path)
    differs = is_loading or any(_only_its_own(frame, own, peers) for frame in without_way_to_model(path))
    where = f"{named.place()}, where its peers do not" if differs else named.place()
    return StackDifference(
        differs=differs,
        same=not differs and peers.share(named) >= _ALSO * own.share(named),
        place=named.place(),
        sentence=f"It spends the extra time in {where}.",
        hotspots=_hotspots(by_excess, own, peers),
    )


def _z(frame: Frame, own: Profile, peers: Profile) -> float:
    """The two-proportion z-test."""
    pooled = (own.samples[frame] + peers.samples[frame]) / (own.total + peers.total)
    variance = pooled * (1 - pooled) * (1 / own.total + 1 / peers.total)
    # The normal approximation fails for a handful of samples.
    if variance == 0 or own.samples[frame] < _SIGNIFICANT_Z:
        return 0.0
    return (own.share(frame) - peers.share(frame)) / math.sqrt(variance)


def _stack_excess(folded: str, own: Profile, peers: Profile) -> float:
    return own.stacks.get(folded, 0) / own.total - peers.stacks.get(folded, 0) / peers.total


def _through(holders: set[Frame], frames: Stack) -> Stack:
    return tuple(frame for frame in frames if frame in holders or frame.whole_function in holders)


def _only_its_own(frame: Frame, own: Profile, peers: Profile) -> bool:
    function = frame.whole_function
    return not frame.every_rank_runs and peers.share(function) < _NEVER * own.share(function)


def _hotspots(by_excess: list[str], own: Profile, peers: Profile) -> list[Hotspot]:
    """The stacks in which the rank is most above its peers, and the one in which they are most above it."""
    waiting = min(peers.stacks, key=lambda folded: (_stack_excess(folded, own, peers), folded))
    above = [folded for folded in by_excess[: _HOTSPOTS - 1] if _stack_excess(folded, own, peers) >= 0.01]
    return [
        Hotspot(
            share=round(own.stacks.get(folded, 0) / own.total, 2),
            peers=round(peers.stacks.get(folded, 0) / peers.total, 2),
            stack=folded,
        )
        for folded in dict.fromkeys([*above, waiting])
    ]
