"""The classes that a job's saved state may hold, by the tag under which each is stored.

A tag never changes, so a class can be renamed or moved freely. Its constructor's fields are what is stored:
a new one needs a default, and one that is renamed or dropped needs a step in `upgrades`.
"""

from laggard.detectors.failures.crashes import Crashes
from laggard.detectors.failures.heartbeats import Heartbeats
from laggard.detectors.failures.stalls import Stalls
from laggard.detectors.finding_log import FindingLog
from laggard.detectors.hardware.gauges import Gauges
from laggard.detectors.hardware.symptoms import Symptoms
from laggard.detectors.model import Model
from laggard.detectors.runner import DETECTORS, DetectorRunner
from laggard.detectors.signals.own_time import TokenCost
from laggard.detectors.signals.recent_steps import RecentSteps
from laggard.detectors.signals.step_sample import StepReducer
from laggard.detectors.slow_network.episode import NetworkEpisode, Place
from laggard.detectors.slow_rank.counters import CounterTrends
from laggard.detectors.slow_rank.detector import NodeScore
from laggard.detectors.slow_rank.episode import Episode, Slowdown
from laggard.detectors.slow_rank.proposer import Proposer
from laggard.detectors.slow_rank.scan import Scan, View
from laggard.detectors.stats.history import History
from laggard.detectors.stats.shape import Shape
from laggard.detectors.stats.tracker import Candidate, Tracker
from laggard.detectors.stats.watch import Watch
from laggard.detectors.whatif.prices import Loss, WhatIf
from laggard.detectors.whatif.steps import TimedSteps
from laggard.detectors.whole_job.imbalance import ImbalanceEpisode, StepLoad
from laggard.detectors.whole_job.input_bound import InputStep
from laggard.detectors.whole_job.step_time import Shift
from laggard.detectors.whole_job.wall_time import HeldStep
from laggard.pipeline.attempt import AttemptState, DeadAttempt
from laggard.pipeline.runs import Run
from laggard.pipeline.step_buffer import StepBuffer
from laggard.pipeline.stray_ranks import StrayRanks
from laggard.pipeline.time_slices import TimeSlicer
from laggard.pipeline.watermark import LastSteps
from laggard.schema.findings import (
    Attribution,
    Cell,
    Counter,
    Evidence,
    Finding,
    Hotspot,
    Series,
    StackGroup,
    Wait,
)
from laggard.schema.time_use import LostTime

CLASSES: dict[str, type] = {
    **DETECTORS,
    "Loss": Loss,
    "WhatIf": WhatIf,
    "TimedSteps": TimedSteps,
    "Crashes": Crashes,
    "Heartbeats": Heartbeats,
    "Stalls": Stalls,
    "Ledger": FindingLog,
    "Gauges": Gauges,
    "Symptoms": Symptoms,
    "Model": Model,
    "Diagnosis": DetectorRunner,
    "TokenCost": TokenCost,
    "Recent": RecentSteps,
    "Sampler": StepReducer,
    "WireEpisode": NetworkEpisode,
    "Place": Place,
    "NodeScore": NodeScore,
    "Episode": Episode,
    "Slowness": Slowdown,
    "Proposer": Proposer,
    "Scan": Scan,
    "View": View,
    "CounterTrends": CounterTrends,
    "History": History,
    "Shape": Shape,
    "Tracker": Tracker,
    "Watch": Watch,
    "Candidate": Candidate,
    "StepLoad": StepLoad,
    "Spell": ImbalanceEpisode,
    "Shift": Shift,
    "InputStep": InputStep,
    "HeldStep": HeldStep,
    "LostTime": LostTime,
    "Attempt": AttemptState,
    "DeadAttempt": DeadAttempt,
    "Run": Run,
    "Stream": StepBuffer,
    "StrayRanks": StrayRanks,
    "Stepless": TimeSlicer,
    "LastSteps": LastSteps,
    "Finding": Finding,
    "Evidence": Evidence,
    "Attribution": Attribution,
    "Series": Series,
    "Counter": Counter,
    "Wait": Wait,
    "Cell": Cell,
    "StackGroup": StackGroup,
    "Hotspot": Hotspot,
}
