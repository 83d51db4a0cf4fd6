"""What the packages exchange: telemetry, findings, configuration and errors."""
