"""The ledger of issued replies, the diagnosis of each request against it, and the report. No I/O."""

from thinkcheck.findings.report import Coverage, Finding, Report

__all__ = ["Coverage", "Finding", "Report"]
