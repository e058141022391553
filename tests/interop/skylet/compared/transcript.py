"""What a scenario saw, in a form that two servers can agree on."""

import json
import time
from typing import NamedTuple

import grpc
from google.protobuf import json_format, message

from harness.client import LogStream
from harness.waiting import poll


class Failure(NamedTuple):
    code: str
    explained: bool = True


class Log(NamedTuple):
    text: str
    exit_code: int


def attempt(call, /, **fields):
    """The reply or the failure. Elsewhere a failure ends the scenario, so two servers cannot agree by both failing."""
    try:
        return call(**fields)
    except grpc.RpcError as error:
        return Failure(error.code().name, bool(error.details()))


def _mask(key, value):
    match key, value:
        case _, dict():
            return {key: _mask(key, inner) for key, inner in value.items()}
        case _, list():
            return [_mask(key, inner) for inner in value]
        case (("submitted_at" | "start_at" | "end_at"), float()) if abs(time.time() - value) < 600:
            return "recent"
        case "pid", _ if int(value) > 0:
            return "a pid"
        case "metadata", str():
            return json.loads(value)
    return value


def normalised(value):
    match value:
        case LogStream():
            text, exit_code = value.result()
            *chunks, last = value.messages
            assert not last.log_line, "the last message carries only the exit code"
            assert not any(chunk.exit_code for chunk in chunks), "only the last message carries the exit code"
            return Log(text, exit_code)
        case message.Message():
            return _mask(None, json_format.MessageToDict(value, preserving_proto_field_name=True))
        case dict():
            return _mask(None, value)
    return value


class Transcript:
    def __init__(self, server, intended):
        self.server = server
        self.cases = {}
        self._intended = intended

    def __call__(self, case, value):
        assert case not in self.cases, f"two cases are named {case!r}"
        self.cases[case] = normalised(value)

    def eventually(self, case, probe):
        """For an intended difference that takes a moment to show: waits for what the table says of this server."""
        self(case, poll(lambda: normalised(probe()), lambda value: value == self._intended[case]))
