"""Compares proto/skypilot with the descriptors in SkyPilot's wheel."""

import importlib
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

from harness.runtime import NIGHTLY

pytestmark = pytest.mark.per_release

PROTOS = Path(__file__).parents[3] / "proto/skypilot"
FILES = ["autostop", "jobs", "managed_jobs", "serve"]

# Only its number travels, so the old client cannot tell.
RENAMED_SINCE_OLD = {"MANAGED_JOB_SCHEDULE_STATE_INVALID": "DEPRECATED_MANAGED_JOB_SCHEDULE_STATE_INVALID"}


def enum_facts(scope, enums):
    for enum in enums:
        for value in enum.value:
            yield "value", f"{scope}.{enum.name}", value.number, RENAMED_SINCE_OLD.get(value.name, value.name)


def message_facts(scope, messages):
    for message in messages:
        name = f"{scope}.{message.name}"
        yield "message", name, message.options.map_entry
        for field in message.field:
            oneof = message.oneof_decl[field.oneof_index].name if field.HasField("oneof_index") else None
            shape = field.type, field.type_name, field.label, field.proto3_optional, oneof
            yield "field", name, field.number, field.name, *shape
        yield from message_facts(name, message.nested_type)
        yield from enum_facts(name, message.enum_type)


def facts(file):
    methods = [
        ("method", service.name, rpc.name, rpc.input_type, rpc.output_type, rpc.client_streaming, rpc.server_streaming)
        for service in file.service
        for rpc in service.method
    ]
    assert methods
    types = *message_facts(file.package, file.message_type), *enum_facts(file.package, file.enum_type)
    return {("file", file.package, file.syntax), *methods, *types}


@pytest.mark.parametrize("name", FILES)
def test_our_definition_matches_the_wheel(name, tmp_path):
    compiled = tmp_path / "descriptors"
    assert protoc.main(["protoc", f"--proto_path={PROTOS}", f"--descriptor_set_out={compiled}", f"{name}.proto"]) == 0
    ours = facts(FileDescriptorSet.FromString(compiled.read_bytes()).file[0])
    module = importlib.import_module(f"sky.schemas.generated.{name}v1_pb2")
    theirs = facts(FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
    assert theirs - ours == set()
    if NIGHTLY:
        assert ours - theirs == set()


def test_no_definition_is_left_out():
    assert sorted(path.stem for path in PROTOS.glob("*.proto")) == FILES
