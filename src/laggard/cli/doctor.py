"""`laggard doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import (
    DEFAULT_DB,
    EXIT_CANNOT_TELL,
    EXIT_WRONG,
    ConfigOption,
    JsonFlag,
    UrlOption,
    print_json,
    print_table,
)
from laggard.cli.serve import DEFAULT_TOPIC, MaybeKafkaOption, TopicOption
from laggard.schema.errors import LaggardError


def doctor(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="PATH", help="Recordings to check.")] = None,
    kafka: MaybeKafkaOption = None,
    url: UrlOption = None,
    topic: TopicOption = DEFAULT_TOPIC,
    nodelist: Annotated[str | None, typer.Option(help="Nodes that should report: 'gpu-[001-064]'.")] = None,
    config: ConfigOption = None,
    db: Annotated[Path, typer.Option(help="Check the server that has this database open.")] = DEFAULT_DB,
    as_json: JsonFlag = False,
) -> None:
    """Check a rollout: who reports and who does not, clock offsets, lag, and what to turn on.

    Exits 1 if something is wrong, and 3 if it cannot tell.

    Example: laggard doctor --url http://127.0.0.1:8400 --nodelist 'gpu-[001-064]'
    """
    from dataclasses import asdict

    from laggard.kafka.broker import Broker
    from laggard.schema.config import load_config
    from laggard.schema.findings import FORMAT
    from laggard.schema.records import from_plain
    from laggard.service.client import server_for
    from laggard.service.doctor.checks import DoctorReport
    from laggard.service.doctor.collect import examine_files, examine_topic

    server = server_for(None if paths or kafka else db, url)
    if [bool(paths), bool(kafka), bool(server)].count(True) != 1:
        raise LaggardError(
            "give one thing to check: a running server with --url or --db, brokers with --kafka, or a PATH"
        )
    if server:
        found = from_plain(DoctorReport, server.get("/v1/doctor", nodelist=nodelist))
    elif kafka:
        found = examine_topic(Broker(kafka, topic, load_config(config).kafka), nodelist)
    else:
        found = examine_files(paths or [], nodelist)
    if as_json:
        print_json({"format": FORMAT, **asdict(found)})
    else:
        print_table(["result", "about", ""], [(one.level, one.subject, one.text) for one in found.checks])
    levels = {check.level for check in found.checks}
    if levels & {"problem", "unknown"}:
        raise typer.Exit(EXIT_WRONG if "problem" in levels else EXIT_CANNOT_TELL)


def register(app: typer.Typer) -> None:
    app.command()(doctor)
