"""OpenTelemetry metrics. They carry names and never values or ids."""
