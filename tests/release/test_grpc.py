"""Clients that were generated from the last release's definitions still fit."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

import manual
from harness import Version, version


def declarations(tree: Version, scratch: Path) -> set[str]:
    """Each message, field, enum value and RPC, as a line that has all that a client depends on."""
    folder = tree.source / "proto"
    found = set()
    for path in folder.glob("headlet/v1/*.proto"):
        out = scratch / "descriptors"
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", f"-o{out}", path], check=True)
        [file] = FileDescriptorSet.FromString(out.read_bytes()).file
        found.update(types(file.package, file.message_type, file.enum_type))
        for service in file.service:
            for rpc in service.method:
                takes = "stream " * rpc.client_streaming + rpc.input_type
                gives = "stream " * rpc.server_streaming + rpc.output_type
                found.add(f"rpc {file.package}.{service.name}/{rpc.name}({takes}) returns ({gives})")
    return found


def types(scope: str, messages: Any, enums: Any) -> Iterator[str]:
    for enum in enums:
        for value in enum.value:
            yield f"{scope}.{enum.name}.{value.name} = {value.number}"
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            label = FieldDescriptorProto.Label.Name(field.label)
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
            oneof = f" in {message.oneof_decl[field.oneof_index].name}" if field.HasField("oneof_index") else ""
            yield f"{label} {kind} {name}.{field.name} = {field.number}{oneof}"
        yield from types(name, message.nested_type, message.enum_type)


def test_every_message_field_and_rpc_is_kept(tmp_path):
    released = declarations(manual.RELEASE, tmp_path)
    assert "message headlet.v1.JobSpec" in released
    assert sorted(released - declarations(version("today"), tmp_path)) == []
