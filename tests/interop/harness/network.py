"""Keeps skylet's port free from one node to the next. These settings belong to the run's own network namespace."""

from pathlib import Path

from harness.runtime import PORT

_SETTINGS = Path("/proc/sys/net/ipv4")


def reset() -> None:
    # The port is in the ephemeral range, so any client could be given it, and one that polls it could reach itself.
    (_SETTINGS / "ip_local_reserved_ports").write_text(str(PORT))
    # A connection in TIME_WAIT makes `attempt_skylet` pick another port, for a minute.
    (_SETTINGS / "tcp_max_tw_buckets").write_text("0")


def allow_time_wait(half_closed_seconds: int = 60) -> None:
    """Until the next node, closed connections linger as they do on a real machine."""
    (_SETTINGS / "tcp_fin_timeout").write_text(str(half_closed_seconds))
    (_SETTINGS / "tcp_max_tw_buckets").write_text("65536")
