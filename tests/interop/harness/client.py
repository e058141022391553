"""SkyPilot's own `SkyletClient`, with requests written as keyword arguments."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import grpc
from sky.backends.cloud_vm_ray_backend import SkyletClient
from sky.schemas.generated import autostopv1_pb2, jobsv1_pb2, managed_jobsv1_pb2, managed_jobsv1_pb2_grpc

from harness.runtime import PORT
from harness.waiting import DEADLINE, until

# The client's methods whose names do not follow from their request's.
_MANAGED_REQUESTS = {
    "get_managed_job_controller_version": managed_jobsv1_pb2.GetVersionRequest,
    "get_managed_job_table": managed_jobsv1_pb2.GetJobTableRequest,
    "get_all_managed_job_ids_by_name": managed_jobsv1_pb2.GetAllJobIdsByNameRequest,
    "cancel_managed_jobs": managed_jobsv1_pb2.CancelJobsRequest,
}


def _request_type(method: str) -> Any:
    name = method.title().replace("_", "") + "Request"
    return _MANAGED_REQUESTS.get(method) or getattr(jobsv1_pb2, name, None) or getattr(autostopv1_pb2, name)


class LogStream:
    """A log stream that is read in the background."""

    def __init__(self, messages: Iterable[Any]) -> None:
        self.messages: list[Any] = []
        self._error: grpc.RpcError | None = None
        self._reader = threading.Thread(target=self._read, args=(messages,), daemon=True)
        self._reader.start()

    def _read(self, messages: Iterable[Any]) -> None:
        try:
            for message in messages:
                self.messages.append(message)
        except grpc.RpcError as error:
            self._error = error

    @property
    def text(self) -> str:
        return "".join(message.log_line for message in self.messages)

    def until_shown(self, text: str) -> None:
        until(f"the log shows {text!r}", lambda: not self._reader.is_alive() or text in self.text)
        assert text in self.text, f"the stream ended with {self.text!r} and {self._error}"

    def result(self) -> tuple[str, int]:
        """The whole text, and the last message's exit code, which is the one that SkyPilot keeps."""
        self._reader.join(DEADLINE)
        assert not self._reader.is_alive(), f"the stream is still open after {self.text!r}"
        if self._error:
            raise self._error
        return self.text, self.messages[-1].exit_code


class Client:
    """`client.add_job(job_name="x")` calls `SkyletClient.add_job(AddJobRequest(job_name="x"))`, and so on."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._target = f"{host}:{PORT}"
        self._connect()

    def _connect(self) -> None:
        # A shared pool would hand on the back-off that an earlier server's end caused.
        self.channel = grpc.insecure_channel(self._target, [("grpc.use_local_subchannel_pool", 1)])
        self.skylet = SkyletClient(self.channel)

    def reconnect(self) -> None:
        self.close()
        self._connect()

    def close(self) -> None:
        self.channel.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call, request = getattr(self.skylet, method), _request_type(method)
        return lambda timeout=DEADLINE, **fields: call(request(**fields), timeout=timeout)

    def tail_logs(self, **fields: Any) -> LogStream:
        return LogStream(self.skylet.tail_logs(jobsv1_pb2.TailLogsRequest(**fields), timeout=None))

    def stream_managed_logs(self, **fields: Any) -> LogStream:
        """Through the generated stub: `SkyletClient` has no method for a call that skylet never implemented."""
        stub = managed_jobsv1_pb2_grpc.ManagedJobsServiceStub(self.channel)
        return LogStream(stub.StreamLogs(managed_jobsv1_pb2.StreamLogsRequest(**fields)))
