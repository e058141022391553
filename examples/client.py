"""Runs a job through headlet's gRPC API, with plain grpcio.

pip install grpcio grpcio-tools
headlet queue                 # starts an agent, if none is running
python examples/client.py
"""

import os
import sys
from pathlib import Path

import grpc


def main() -> int:
    # grpcio-tools compiles the definitions as they are imported, and looks for them on sys.path.
    sys.path.append(str(Path(__file__).resolve().parent.parent / "proto"))
    messages, services = grpc.protos_and_services("headlet/v1/headlet.proto")

    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    home = os.environ.get("HEADLET_HOME") or state / "headlet"
    # Without this, grpcio makes an authority of the socket's path, which HTTP/2 does not allow.
    channel = grpc.insecure_channel(f"unix:{home}/agent.sock", options=[("grpc.default_authority", "localhost")])
    jobs = services.JobsStub(channel)

    task = messages.TaskSpec(shell=b"echo hello from job $HEADLET_JOB_ID")
    job = messages.JobRef(id=jobs.Submit(messages.JobSpec(name="from-python", tasks=[task])).id)
    for part in jobs.Logs(messages.LogsRequest(job=job, query=messages.LogQuery(follow=True))):
        sys.stdout.buffer.write(part.data)
    return 0 if jobs.Wait(job).state == "succeeded" else 1


if __name__ == "__main__":
    sys.exit(main())
