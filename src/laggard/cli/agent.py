"""`laggard agent`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import ConfigOption
from laggard.cli.serve import DEFAULT_TOPIC, KafkaOption, TopicOption, start_logging


def agent(
    kafka: KafkaOption,
    topic: TopicOption = DEFAULT_TOPIC,
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Where this node's recorders write. Default: as theirs.")
    ] = None,
    inspector: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="A folder with NCCL Inspector's logs.")
    ] = None,
    comma: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="A folder with this node's CoMMA latency files.")
    ] = None,
    ras: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="During a stall, ask NCCL's RAS here, as in localhost:28028."),
    ] = None,
    dcgm: Annotated[
        str | None, typer.Option(metavar="URL", help="This node's dcgm-exporter. Default: run nvidia-smi.")
    ] = None,
    infiniband: Annotated[Path, typer.Option(metavar="DIR", help="The NICs in sysfs.")] = Path(
        "/sys/class/infiniband"
    ),
    nics: Annotated[
        str,
        typer.Option(metavar="NAMES", help="Each GPU's NIC, in order: mlx5_0,mlx5_3,...", show_default=False),
    ] = "",
    state: Annotated[
        Path | None, typer.Option(help="File that remembers what was shipped. Default: one in --dir.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Ship what is there, and stop.")] = False,
    config: ConfigOption = None,
) -> None:
    """Ship this node's recordings to Kafka, with samples of its GPUs and NICs.

    LAGGARD_NODE names the node, as it does for the recorder.

    Example: laggard agent --kafka kafka-1:9092 --dir /var/tmp/laggard
    """
    import logging
    import shutil

    from laggard.kafka.broker import Broker, BrokerError
    from laggard.kafka.publisher import Publisher
    from laggard.recorder.options import Options
    from laggard.schema.config import load_config
    from laggard.service.agent.ras import RasWatch, loopback_address
    from laggard.service.agent.samplers import Dcgm, InfiniBand, NvidiaSmi, Sampler
    from laggard.service.agent.shipping import Agent, Sources
    from laggard.service.tasks import stop_on_signal

    settings, here = load_config(config), Options.read(folder)
    watch = RasWatch(loopback_address(ras), here.directory / f"ras-{here.node}.txt") if ras else None
    broker = Broker(kafka, topic, settings.kafka)
    start_logging()
    log = logging.getLogger(__name__)
    samplers: list[Sampler] = [InfiniBand(infiniband, nics.replace(",", " ").split())]
    if dcgm or shutil.which("nvidia-smi"):
        samplers.append(Dcgm(dcgm) if dcgm else NvidiaSmi())
    else:
        log.warning("no GPU samples: there is no nvidia-smi here, and no --dcgm")
    sources = Sources(here.node, here.directory, inspector or (), samplers, comma or (), watch)
    shipper = Agent(sources, state or here.directory / f".agent-{here.node}-{topic}", settings.service)
    try:
        with Publisher(broker) as publisher, stop_on_signal() as stop:
            log.info("shipping %s of %s to %s", here.directory, here.node, topic)
            if once:
                shipper.run_once(publisher)
            else:
                shipper.run(publisher, stop)
    except BrokerError as error:
        raise BrokerError(f"{error}. What is in the files is shipped at the next start") from None
    log.info("shipped %d rows", publisher.rows)


def register(app: typer.Typer) -> None:
    app.command()(agent)
