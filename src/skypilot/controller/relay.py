"""Answers one call with SkyPilot's own servicer. The caller appends the line that calls `answer`.

It writes one byte when it is ready, reads the request to its end, and writes a status code and then the reply.
"""

import os
import sys
from typing import Any, NoReturn

# SkyPilot logs to stdout.
caller = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)

from sky.skylet import services  # noqa: E402

UNIMPLEMENTED = 12


class Context:
    """As gRPC's own: an abort raises a bare exception, and the last one counts."""

    refusal = b""

    def abort(self, code: Any, details: str) -> NoReturn:
        self.refusal = bytes([code.value[0]]) + details.encode()
        raise Exception()


def reply(servicer: Any, messages: Any, service: str, method: str, request: bytes) -> bytes:
    described = messages.DESCRIPTOR.services_by_name[service].methods_by_name.get(method)
    if not described:
        return bytes([UNIMPLEMENTED])
    context = Context()
    try:
        parsed = getattr(messages, described.input_type.name).FromString(request)
        return b"\0" + bytes(getattr(servicer, method)(parsed, context).SerializeToString())
    except Exception:
        if not context.refusal:
            raise
        return context.refusal


def answer(module: str, service: str, method: str) -> None:
    servicer = getattr(services, f"{service}Impl")()
    caller.write(b"\0")
    caller.flush()
    # The request follows one byte, so that an empty one differs from a caller that has given up.
    if sent := sys.stdin.buffer.read():
        caller.write(reply(servicer, getattr(services, module), service, method, sent[1:]))
        caller.flush()
