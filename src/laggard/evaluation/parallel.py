"""Runs one function over many cases, on every core."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import joblib

from laggard.evaluation.cases import Case
from laggard.schema.progress import OnProgress

T = TypeVar("T")

# Starting the worker processes takes as long as a few cases do.
_MIN_PARALLEL_CASES = 12


def over_cases(
    work: Callable[[Case], T], cases: Sequence[Case], stage: str, on_progress: OnProgress
) -> list[T]:
    pool = joblib.Parallel(n_jobs=-1 if len(cases) >= _MIN_PARALLEL_CASES else 1, return_as="generator")
    results = []
    with warnings.catch_warnings():
        # joblib replaces a worker that has grown, and loses no work by it.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        for result in pool(joblib.delayed(work)(case) for case in cases):
            results.append(result)
            on_progress(stage, len(results), len(cases))
    return results
