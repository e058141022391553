"""Runs a job through headlet's gRPC API, with plain grpcio. For Python itself, the package is simpler: see python/.

pip install grpcio grpcio-reflection
headlet queue                 # starts an agent, if none is running
python client.py
"""

import os
import sys
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase


def call(channel: Any, service: Any, name: str, /, **fields: object) -> Any:
    method = service.methods_by_name[name]
    request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    kind = channel.unary_stream if method.server_streaming else channel.unary_unary
    return kind(f"/{service.full_name}/{name}", request.SerializeToString, reply.FromString)(request(**fields))


def main() -> int:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    home = os.environ.get("HEADLET_HOME") or state / "headlet"
    # Without this, grpcio makes an authority of the socket's path, which HTTP/2 does not allow.
    channel = grpc.insecure_channel(f"unix:{home}/agent.sock", options=[("grpc.default_authority", "localhost")])
    # The agent describes its own API, so no .proto file is needed.
    jobs = DescriptorPool(ProtoReflectionDescriptorDatabase(channel)).FindServiceByName("headlet.v1.Jobs")

    task = {"shell": b"echo hello from job $HEADLET_JOB_ID"}
    job = call(channel, jobs, "Submit", name="from-python", tasks=[task]).id
    for part in call(channel, jobs, "Logs", job={"id": job}, query={"follow": True}):
        sys.stdout.buffer.write(part.data)
    return 0 if call(channel, jobs, "Wait", id=job).state == "succeeded" else 1


if __name__ == "__main__":
    sys.exit(main())
