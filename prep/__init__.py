"""Scans to sharded TFRecords. The names in `__all__` are the public API; see docs/api.md."""

from typing import TYPE_CHECKING, Any

from prep.findings import Finding, JobError, UsageError

if TYPE_CHECKING:
    from prep.job.launch import convert

__all__ = ["Finding", "JobError", "UsageError", "convert"]


def __getattr__(name: str) -> Any:
    # On demand, because `train` imports this package and must not load Beam.
    if name == "convert":
        from prep.job.launch import convert

        return convert
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
