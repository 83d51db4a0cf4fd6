"""The one typed configuration. Each section's file gives the reason for its defaults."""

from os import PathLike
from pathlib import Path

from pydantic import Field

from laggard.schema.config.alerts import AlertRoute
from laggard.schema.config.detection import DetectionConfig
from laggard.schema.config.kafka import KafkaConfig
from laggard.schema.config.log_rules import LogRule
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.config.service import ServiceConfig
from laggard.schema.settings import Settings, load_settings


class Config(Settings):
    alerts: tuple[AlertRoute, ...] = ()
    detection: DetectionConfig = Field(default_factory=DetectionConfig)
    kafka: KafkaConfig = Field(default_factory=KafkaConfig)
    log_rules: tuple[LogRule, ...] = ()
    policy: PolicyConfig = Field(default_factory=PolicyConfig)
    service: ServiceConfig = Field(default_factory=ServiceConfig)


def load_config(path: str | PathLike[str] | None) -> Config:
    return Config() if path is None else load_settings(Config, Path(path))
