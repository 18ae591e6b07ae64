"""Integrations with OpenTelemetry and pytest."""
