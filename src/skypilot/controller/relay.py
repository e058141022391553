"""Answers one call with SkyPilot's own servicer. The caller appends the line that calls `answer`.

It writes a NUL when it is ready, reads the request to its end, and writes a status code and then the reply.
Nothing but imports may come before SkyPilot's, or the warm process would not take it.
"""

import contextlib
import os
import sys
from typing import Any, NoReturn

from sky.skylet import services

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
    # SkyPilot logs to stdout. A caller that has given up has closed both pipes.
    with contextlib.suppress(BrokenPipeError), os.fdopen(os.dup(1), "wb") as caller:
        os.dup2(2, 1)
        servicer = getattr(services, f"{service}Impl")()
        caller.write(b"\0")
        caller.flush()
        # The request follows one byte, so that an empty one differs from none.
        if sent := sys.stdin.buffer.read():
            caller.write(reply(servicer, getattr(services, module), service, method, sent[1:]))
