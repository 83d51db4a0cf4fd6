"""`laggard serve`: the one process that has the database open."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from laggard.schema.errors import LaggardError
from laggard.service.address import advertised, http_url
from laggard.service.alerts.task import alerts_task
from laggard.service.context import Service
from laggard.service.http.app import create_app
from laggard.service.server.health import health_task
from laggard.service.tasks import Task, every, run_together

log = logging.getLogger(__name__)

_NOTIFY_EVERY_S = 1


def _expiry(service: Service) -> Task:
    return every(3600, lambda: service.store.expire(service.config.service.keep_summaries_days))


def webhook_task(service: Service) -> Task:
    return every(_NOTIFY_EVERY_S, service.notifier.tick)


def _replanning(service: Service) -> Task:
    """In its own thread, since a large plan takes seconds and a drain must not wait for it."""

    def tick() -> None:
        if service.replanner:
            service.replanner.tick(service.status.is_fresh)

    return every(service.config.policy.tick_s, tick)


TASKS: list[Callable[[Service], Task]] = [_expiry, health_task, _replanning, webhook_task, alerts_task]
"""What every server runs beside its feed, each in a thread of its own."""


def serve(service: Service, listener: socket.socket, feed: list[Task], stop: threading.Event) -> None:
    """Runs until `stop` is set, or a task fails."""
    host, port = listener.getsockname()[:2]
    service.url = http_url(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
    tasks = [*feed, *(make(service) for make in TASKS)]
    with answering(service, listener) as url, advertised(service.store.path, listener, service.token_file):
        log.info("serving %s at %s", service.store.path, url)
        if service.open_reads:
            log.info("changes need the token in %s", service.token_file)
        run_together(tasks, stop)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise LaggardError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


@contextmanager
def answering(service: Service, listener: socket.socket) -> Iterator[str]:
    """Answers HTTP requests while the block runs, and gives the URL."""
    host, port = listener.getsockname()[:2]
    settings = uvicorn.Config(
        create_app(service), log_config=None, access_log=False, timeout_graceful_shutdown=5
    )
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield http_url(host, port)
    finally:
        server.should_exit = True
        thread.join()
