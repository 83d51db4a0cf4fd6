"""The `[kafka]` section. `LAGGARD_KAFKA_<KEY>` in the environment overrides a key."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr

from laggard.schema.settings import Settings


class KafkaConfig(Settings):
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    ssl_cafile: Path | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_password: SecretStr | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    sasl_username: str | None = None
    sasl_password: SecretStr | None = None

    # A partition has one worker, so this is the most workers that can share the load.
    partitions: int = Field(default=12, ge=1)
    # -1 takes the broker's default.
    replication_factor: int = Field(default=-1, ge=-1)
    # Workers resume from snapshots, so telemetry need only outlast an outage of all of them.
    retention_hours: float = Field(default=24.0, gt=0)
    # Results and dead letters are small, and should outlast a server that is down for a long weekend.
    results_retention_hours: float = Field(default=168.0, gt=0)

    # Just under a broker's default limit. A topic with a lower limit lowers it.
    max_message_bytes: int = Field(default=1_000_000, ge=4096)
    # Longer than a broker takes to restart.
    retry_s: float = Field(default=60.0, ge=1)
    # How long the jobs of a killed worker wait for another. Brokers refuse less than 6 s by default.
    session_timeout_s: float = Field(default=10.0, gt=0)
    # The most telemetry that a worker reads again after a crash.
    snapshot_every_s: float = Field(default=15.0, gt=0)
