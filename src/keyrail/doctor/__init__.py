"""Check the configuration of a deployment, without changing it."""

from keyrail.doctor.report import Check, NodeReport, Report
from keyrail.doctor.runner import examine

__all__ = ["Check", "NodeReport", "Report", "examine"]
