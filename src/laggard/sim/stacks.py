"""The `stacks` rows of an emulated job: where the training thread of a made-up script would be."""

import numpy as np
import polars as pl

from laggard.sim.arrays import Flags, Floats, Ints, stream
from laggard.sim.scenario import FaultSpec
from laggard.sim.workload import Work

# As the recorder does while all is well: a report for about eight steps, of four samples each.
STEPS_PER_REPORT = 8
_SAMPLES = 32

_LOOP = "train.py:<module>:240;train.py:main"
_C10D = "torch/distributed/distributed_c10d.py"
_LOADER = "torch/utils/data/dataloader.py"
_STACKS = {
    "compute": f"{_LOOP}:208;model.py:forward:96",
    "input": f"{_LOOP}:205;{_LOADER}:__next__:741;{_LOADER}:_get_data:1483;queue.py:get:180",
    "chore": f"{_LOOP}:218;train.py:log_metrics:131",
    "checkpoint": f"{_LOOP}:224;train.py:save_checkpoint:152;torch/serialization.py:save:967",
    "wait": f"{_LOOP}:212;{_C10D}:all_reduce:3007",
    "odd call": f"{_LOOP}:210;train.py:gather_metrics:119;{_C10D}:all_gather:3990",
    "eval": f"{_LOOP}:221;train.py:evaluate:170;model.py:forward:96",
    "lock": f"{_LOOP}:205;data.py:wait_for_lock:88",
}
TEXTS = pl.Series(list(_STACKS.values()))
_INDEX = {name: index for index, name in enumerate(_STACKS)}


def draw_samples(work: Work, row: int, step_s: float, seed: int, *key: int | str) -> Ints:
    """Ranks by the first five of `TEXTS`, from one step's times. A collection shows as compute."""
    computing_s = work.compute_s[row] - work.chores_s[row] + work.gc_s[row]
    own_s = np.stack([computing_s, work.input_s[row], work.chores_s[row], work.saving_s[row]], axis=1).clip(0)
    waiting_s = (step_s - own_s.sum(axis=1, keepdims=True)).clip(0)
    times_s: Floats = np.hstack([own_s, waiting_s])
    return stream(seed, *key).multinomial(_SAMPLES, times_s / times_s.sum(axis=1, keepdims=True))


def standing_still(fault: FaultSpec, rank: int, waiting: Flags) -> Ints:
    """Each rank's place in `TEXTS`, while `fault` on `rank` holds the job up."""
    places = np.where(waiting, _INDEX["wait"], _INDEX["compute"])
    if fault.phase in _INDEX:
        places[rank] = _INDEX[fault.phase]
    elif fault.kind == "mismatch":
        places[rank] = _INDEX["odd call"]
    elif fault.kind == "pause":
        places[rank] = _INDEX["lock"]
    return places
