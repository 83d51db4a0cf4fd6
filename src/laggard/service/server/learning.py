"""Turns the labels in the database into a correction to the model, for the jobs that start later."""

import logging

from laggard.detectors.model import Model
from laggard.detectors.model.online import Correction, Labelled, adapt
from laggard.service.context import Service
from laggard.service.tasks import Task, every
from laggard.store.labels import keep_labelled_candidates, labelled_candidates, labels_version

log = logging.getLogger(__name__)

_LEARN_EVERY_S = 1


class Learner:
    def __init__(self, service: Service, base: Model) -> None:
        self._service, self._base = service, base
        self._labels: tuple[object, ...] = ()

    def tick(self) -> None:
        """Goes through all labels again, because a new one may correct an old one."""
        store = self._service.store
        labels = labels_version(store)
        if labels == self._labels or not self._service.config.service.learn_from_labels:
            return
        keep_labelled_candidates(store)
        examples = [Labelled(*row) for row in labelled_candidates(store)]
        self._labels = labels
        if not examples and self._service.learned is None:
            return
        adapted = adapt(self._base, examples)
        model = adapted.model.renamed(self._base.name) if examples and adapted.helps else self._base
        correction = Correction(self._base.name, model.name, model.alarm)
        if correction != self._service.learned:
            self._service.learned = correction
            log.info("new jobs use the model %s: %s", model.name, adapted.text())


def learning_task(service: Service, base: Model) -> Task:
    """It learns once at the start, so that the first jobs gain from the labels that are there."""
    learner = Learner(service, base)
    learner.tick()
    return every(_LEARN_EVERY_S, learner.tick)
