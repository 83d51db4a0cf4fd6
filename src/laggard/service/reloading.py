"""SIGHUP reads the config file again."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from laggard.detectors.users.loading import with_detectors
from laggard.schema.config import Config, load_config
from laggard.schema.errors import LaggardError
from laggard.schema.settings import Settings
from laggard.service.tasks import Task, every

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.2
# Running jobs' detectors, the connections and the timers were built from these.
_WORKERS_SETTINGS = (
    "detection",
    "kafka",
    "service.ended_grace_s",
    "service.abandon_after_s",
    "service.learn_from_labels",
)
_SCHEDULER = ("policy.scheduler", "policy.scheduler_command")
_FIXED = (*_WORKERS_SETTINGS, *_SCHEDULER, "policy.tick_s", "log_rules")


@contextmanager
def hangups() -> Iterator[threading.Event]:
    """An event that SIGHUP sets."""
    asked = threading.Event()
    before = signal.signal(signal.SIGHUP, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGHUP, before)


def reload_task(
    asked: threading.Event,
    path: Path | None,
    detectors: Sequence[str],
    config: Config,
    use: Callable[[Config], None] | None,
) -> Task:
    """`use` puts a config in force. A worker has none, since all of its settings need a restart."""

    def reload() -> None:
        nonlocal config
        if not asked.is_set():
            return
        asked.clear()
        if path is None:
            log.warning("there is no config to reload: start with --config FILE")
            return
        try:
            wanted = with_detectors(load_config(path), detectors)
        except LaggardError as error:
            log.error("the config was not reloaded, and the old one stays in force: %s", error)
            return
        changed = changed_keys(config, wanted)
        # A policy that was written for another scheduler must not act on this one.
        fixed = (*_FIXED, "policy") if _among(changed, _SCHEDULER) else _FIXED
        later = _among(changed, fixed if use else _WORKERS_SETTINGS)
        now = [key for key in changed if use and key not in later]
        if use and now:
            use(config := _with_keys(config, wanted, now))
        log.info("reloaded %s: %s", path, f"now in force: {', '.join(now)}" if now else "nothing changes now")
        if later:
            log.warning("these changes need a restart: %s", ", ".join(later))

    return every(_LOOK_EVERY_S, reload)


def changed_keys(old: Settings, new: Settings) -> list[str]:
    """Names only, as in `policy.caps.nodes_out`: a value may be a secret."""
    keys = []
    for name, before in old:
        after = getattr(new, name)
        if isinstance(before, Settings):
            keys += [f"{name}.{key}" for key in changed_keys(before, after)]
        elif before != after:
            keys.append(name)
    return keys


def _among(keys: list[str], sections: Sequence[str]) -> list[str]:
    return [key for key in keys if any(f"{key}.".startswith(f"{section}.") for section in sections)]


def _with_keys(old: Any, new: Settings, keys: list[str]) -> Any:
    for key in keys:
        name, _, rest = key.partition(".")
        value = _with_keys(getattr(old, name), getattr(new, name), [rest]) if rest else getattr(new, name)
        old = old.model_copy(update={name: value})
    return old
