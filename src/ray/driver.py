"""headlet's only way to Ray: `driver.py survey|run|claim|settle`, with a plan in the environment.

What it takes from Ray is detached, and is named in a state file before it is taken. So if `run` is killed, Ray hands
nothing to others while ranks still live, and `settle` ends them and gives it back. Each rank runs under
`headlet contain`, whose stdin is a locked file: the lock is free once the rank's last process is gone.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]

PIECE = 1 << 20
LONGEST_LINE = 1 << 16
CONNECT_PATIENCE = 30.0
NODE_PATIENCE = 30.0
# After a forced cancel, what is kept of this step's few seconds for giving the nodes back.
TIME_TO_RELEASE = 1.5
SURVEY_INTERVAL = 3.0
HEAD_RESOURCE = "node:__internal_head__"
NODES_OWN = re.compile("HOME|HOSTNAME|TMPDIR|RAY_.*")
LAST_STEPS = "HEADLET_LAST_STEPS"
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HEADLET_KEPT_CUDA_VISIBLE_DEVICES")
# On a node with AMD's cards Ray sets the first, which beats CUDA's.
AMD_VARIABLES = ("HIP_VISIBLE_DEVICES", "HEADLET_KEPT_HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


class Failure(Exception):
    def __init__(self, reason: str, code: int = 1) -> None:
        super().__init__(reason)
        self.code = code


def text(value: str | list[int]) -> str:
    """What is not UTF-8 comes as a list of bytes."""
    return value if isinstance(value, str) else os.fsdecode(bytes(value))


def padded(address: str) -> str:
    """Sorts 10.0.0.9 before 10.0.0.10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(4), address)


def rebased(path: str, old: str, new: str) -> str:
    return new + path[len(old) :] if old and f"{path}/".startswith(f"{old}/") else path


# On each node.


def folder_of(name: str) -> Path:
    folder = Path(tempfile.gettempdir(), name)
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def is_gone(folder: Path) -> bool:
    with open(folder / "lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def look(name: str, offset: int, was_ready: bool, order: int = 0) -> Json:
    """Waits a moment for news of a rank.

    `order` is a signal for its worker: TERM ends it, QUIT does at once, and USR2 also cuts its upload short.
    """
    folder, give_up = folder_of(name), time.monotonic() + 0.5
    if order:
        (folder / "ended").touch()
    while True:
        gone, ready = is_gone(folder), (folder / "ready").exists()
        with contextlib.suppress(OSError, ValueError):
            worker = int((folder / "worker").read_text())
            # The pid is still the worker's if its stdin is the lock.
            if order and (folder / "lock").samefile(f"/proc/{worker}/fd/0"):
                os.kill(worker, order)
                os.kill(worker, signal.SIGCONT)
                order = 0
        with open(folder / "log", "a+b") as log:
            log.seek(offset)
            data = log.read(PIECE)
        if data or gone or ready != was_ready or time.monotonic() > give_up:
            # The script records its own code, since it may outlive the actor. Only KILL keeps it from that.
            code = 128 + signal.SIGKILL if gone and (folder / "worker").exists() else None
            with contextlib.suppress(OSError, ValueError):
                code = int((folder / "code").read_text()) if gone else None
            unclosed = (folder / "unclosed").read_text() if gone and (folder / "unclosed").exists() else None
            closing = {"is_closing": not gone and (folder / "code").exists(), "unclosed": unclosed}
            return {"data": data, "ready": ready, "gone": gone and len(data) < PIECE, "code": code, **closing}
        time.sleep(0.02)


def forget(name: str) -> None:
    shutil.rmtree(folder_of(name))


def script_for(work: Json, folder: Path) -> str:
    """Bash runs a trap once its child has ended. Its own stderr is dropped, or it would log each child's signal."""
    worker, ready, go, code = (shlex.quote(str(folder / name)) for name in ("worker", "ready", "go", "code"))
    without_gpus = ["env", *(f"-u{name}" for name in GPU_VARIABLES + AMD_VARIABLES)]

    def step(argv: list[str]) -> str:
        return f"(exec {shlex.join(argv)}) 2>&3 3>&- || end $?"

    lines = [f"exec </dev/null 3>&2 2>/dev/null; end() {{ trap '' TERM; echo $1 > {code}; exit $1; }}"]
    lines += [f"trap 'end 143' TERM; echo $PPID > {worker}; umask {work['umask']:o}"]
    lines += [*(step(without_gpus + argv) for argv in work["setup"]), f": > {ready}; read -r _ < {go}"]
    return "\n".join([*lines, "trap 'end $?' TERM", *map(step, work["run"]), "end 0"])


class Rank:
    """Holds one node's share of the placement group. `headlet contain` ends the rank if this actor dies."""

    contain: subprocess.Popen[bytes] | None = None

    def describe(self) -> Json:
        import ray

        node, gpus = ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]
        return {"node": node, "address": ray.util.get_node_ip_address(), "gpus": gpus}

    def begin_copy(self, name: str) -> tuple[str, bool]:
        """A retry finds the copy as the last attempt left it, checkpoints and all."""
        self.copy = Path.home() / "headlet_ranks" / name
        if not self.copy.exists():
            self.copy.parent.mkdir(mode=0o700, exist_ok=True)
            self.partial = tempfile.mkdtemp(dir=self.copy.parent, prefix=".partial-")
            self.tar = subprocess.Popen(
                ["tar", "-xpf", "-", "--no-same-owner"], cwd=self.partial, stdin=subprocess.PIPE
            )
        return str(self.copy), not self.copy.exists()

    def receive(self, piece: bytes) -> None:
        assert self.tar.stdin
        self.tar.stdin.write(piece)
        if not piece:
            self.tar.stdin.close()
            if self.tar.wait():
                raise OSError(f"tar cannot unpack the workdir in {socket.gethostname()}:{self.partial}")
            os.rename(self.partial, self.copy)

    def start(self, name: str, work: Json) -> None:
        folder = folder_of(name)
        program = shutil.which("headlet") or shutil.which(work["program"])
        if not program:
            raise OSError("headlet is not on the PATH of its Ray node")
        os.mkfifo(folder / "go")
        self.go = os.open(folder / "go", os.O_RDWR)
        (folder / "script").write_bytes(os.fsencode(script_for(work, folder)))
        cwd = work["cwd"] if os.path.isdir(work["cwd"]) else str(Path.home())
        env = {**os.environ, **work["env"], "PWD": cwd, "HEADLET_KEPT_PWD": cwd}
        if AMD_VARIABLES[0] in os.environ:
            env.update(dict.fromkeys(AMD_VARIABLES, env[GPU_VARIABLES[0]]))
        if LAST_STEPS in env:
            env["HEADLET_UNCLOSED"] = str(folder / "unclosed")
        argv = [program, "contain", "--grace", f"{work['grace_ms']}ms", "--", "bash", str(folder / "script")]
        with open(folder / "lock", "a+") as lock, open(folder / "log", "ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "ended").exists():
                self.contain = subprocess.Popen(
                    argv, cwd=cwd, env=env, stdin=lock, stdout=log, stderr=log, start_new_session=True
                )

    def proceed(self) -> None:
        os.write(self.go, b"\n")

    def look(self, name: str, offset: int, was_ready: bool, order: int = 0) -> Json:
        news = look(name, offset, was_ready, order)
        if news["gone"] and self.contain and not order:
            # If `contain` was killed, the rank has failed, whatever its script made of the TERM.
            code = self.contain.wait()
            news["code"] = 128 - code if code < 0 else news["code"] or code
        return news

    def forget(self, name: str) -> None:
        forget(name)


# On the head.


class Driver:
    def __init__(self, plan: Json) -> None:
        self.plan, self.was_told = plan, False
        self.report: Json = {"phase": "Place"}
        self.state: Json = {}
        self.actors: dict[int, Any] = {}
        self.must_end_at = time.monotonic() + float(os.environ.get("HEADLET_SECONDS_LEFT", "inf"))
        # Ray's own chatter is kept out of the log. `settle` may run after the job's worker and its pipe are gone.
        log = os.open(text(plan["log"]), os.O_WRONLY | os.O_APPEND) if sys.argv[1] == "settle" else os.dup(1)
        self.log = os.fdopen(log, "wb")
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

    def say(self, data: bytes) -> None:
        self.log.write(data)
        self.log.flush()

    def connect(self) -> None:
        address = self.plan["address"]
        try:
            import ray
        except ImportError as error:
            raise Failure(f"{sys.executable} cannot import Ray ({error}); name one that can in ray_python") from None
        self.ray: Any = ray
        # Ray would go on trying for many minutes, and cannot be interrupted.
        problem: list[Exception] = []

        def give_up() -> None:
            self.conclude(Failure(f"the Ray cluster at {address} gives no answer"))

        watchdog = threading.Timer(min(CONNECT_PATIENCE, self.must_end_at - time.monotonic() - 0.5), give_up)
        watchdog.start()
        try:
            if address != "auto":
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            ray.init(address=address, namespace="headlet", log_to_driver=False, logging_level="ERROR")
        except (OSError, ValueError, RuntimeError) as error:
            problem.append(error)
        watchdog.cancel()
        if problem:
            raise ConnectionError(f"cannot reach the Ray cluster at {address}: {problem[0]}")
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "was_told", True))
        nodes = live_nodes()
        own = next(node for node in nodes if node["NodeID"] == ray.get_runtime_context().get_node_id())
        here = [node for node in nodes if node["NodeManagerAddress"] == own["NodeManagerAddress"]]
        self.head = next((node for node in here if HEAD_RESOURCE in node["Resources"]), own)

    def write(self, kind: str, value: Json) -> None:
        fresh = Path(text(self.plan[kind]) + ".new")
        fresh.write_text(json.dumps(value))
        fresh.replace(text(self.plan[kind]))

    def announce(self, **news: Any) -> None:
        self.report.update(news)
        self.write("report", self.report)
        os.kill(os.getppid(), signal.SIGUSR1)

    def conclude(self, failure: Failure | None) -> None:
        if "report" not in self.plan:
            self.say(str(failure or "").encode())
        else:
            ranks = self.state.get("ranks", [])
            if ranks:
                self.report["ranks"] = [
                    {key: rank[key] for key in ("rank", "address", "gpus", "exit_code")} for rank in ranks
                ]
            if failure and sys.argv[1] == "settle":
                nodes = ", ".join(rank["address"] for rank in ranks if not rank.get("is_over"))
                self.report["warning"] = f"{failure}, so processes may be left on {nodes}" if nodes else None
            elif failure and not self.was_told:
                self.report["failure"] = str(failure)
            self.write("report", self.report)
        os._exit(failure.code if failure else 0)

    def get(self, *refs: Any, meanwhile: Callable[[], None] = lambda: None) -> list[Any]:
        while len(self.ray.wait(list(refs), num_returns=len(refs), timeout=0.2)[0]) < len(refs):
            if self.was_told:
                raise Failure("cancelled", 143)
            meanwhile()
        return list(self.ray.get(list(refs)))

    def on(self, node: str) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        return NodeAffinitySchedulingStrategy(node, soft=False)

    def survey(self) -> None:
        self.connect()
        self.say(json.dumps(survey(live_nodes())).encode())

    def claim(self) -> None:
        """Takes a local job's GPUs from Ray, if Ray counts any here."""
        try:
            self.connect()
        except ConnectionError as error:
            self.say(f"headlet: {error}; taking this machine's GPUs to be unused by Ray\n".encode())
            return
        wanted, counted = self.plan["gpus"], self.head["Resources"].get("GPU", 0)
        if 0 < counted < wanted:
            raise Failure(f"the job needs {wanted:g} GPUs, and Ray, which hands out this machine's, has {counted:g}")
        if counted:
            self.state = {"holder": f"headlet-{uuid.uuid4().hex}"}
            self.write("state", self.state)
            options = {"num_cpus": 0, "num_gpus": wanted, "scheduling_strategy": self.on(self.head["NodeID"])}
            holder = self.ray.remote(Rank).options(name=self.state["holder"], lifetime="detached", **options).remote()
            self.report["gpus"] = self.get(holder.describe.remote())[0]["gpus"]

    def run(self) -> None:
        self.connect()
        self.state = {"group": f"headlet-{uuid.uuid4().hex}", "ranks": []}
        if LAST_STEPS in self.plan["env"]:
            closing = json.loads(self.plan["env"][LAST_STEPS])["closing"]
            self.state.update(activity=closing["activity"], failure=closing["failure"])
        self.write("state", self.state)
        lookout = Lookout(self.bundle(), self.plan["nodes"])
        try:
            actors = self.place(lookout)
            self.announce(phase="Setup" if self.plan["setup"] else "Place")
            work = [self.work_for(rank, actor) for rank, actor in zip(self.state["ranks"], actors)]
            self.get(*(a.start.remote(rank["name"], w) for rank, a, w in zip(self.state["ranks"], actors, work)))
            self.follow(actors)
        except self.ray.exceptions.RayActorError:
            raise Failure(f"Ray has lost {lookout.lost() or 'a worker'} before the gang began") from None
        finally:
            # If this fails, `settle` tries again.
            with contextlib.suppress(Exception):
                self.release(self.plan["grace_ms"] / 1000)

    def bundle(self) -> Json:
        plan = self.plan
        # Ray takes fractions only below one, and no bundle that is empty.
        cpus = max(plan["cpus"], 0.001) if plan["cpus"] < 1 else math.ceil(plan["cpus"])
        model = {f"accelerator_type:{plan['model']}": 0.001} if plan["model"] else {}
        wanted = {"CPU": cpus, "GPU": plan["gpus"], "memory": plan["memory"], **model}
        return {name: amount for name, amount in wanted.items() if amount}

    def place(self, lookout: Lookout) -> list[Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        plan, bundle = self.plan, self.bundle()
        bundles = [bundle] * plan["nodes"]
        group = self.ray.util.placement_group(bundles, "STRICT_SPREAD", name=self.state["group"], lifetime="detached")
        share = self.ray.remote(num_cpus=bundle["CPU"], num_gpus=plan["gpus"], max_concurrency=2)(Rank)
        places = [PlacementGroupSchedulingStrategy(group, index) for index in range(plan["nodes"])]
        actors = [share.options(scheduling_strategy=place).remote() for place in places]
        # The actors wait for the group. Its own `wait` takes whole seconds, and each call leaves a request with Ray.
        found = list(zip(self.get(*(actor.describe.remote() for actor in actors), meanwhile=lookout.check), actors))
        found.sort(key=lambda pair: (pair[0]["node"] != self.head["NodeID"], padded(pair[0]["address"])))
        for number, (rank, actor) in enumerate(found):
            self.actors[number] = actor
            rank.update(rank=number, name=f"{self.state['group']}-{number}", offset=0, rest="", exit_code=None)
            self.state["ranks"].append(rank)
        self.write("state", self.state)
        self.report["ranks"] = self.state["ranks"]
        return [actor for _, actor in found]

    def work_for(self, rank: Json, actor: Any) -> Json:
        plan, root = self.plan, text(self.plan["snapshot"] or "")
        copy = self.send_files(root, rank, actor) if root and rank["node"] != self.head["NodeID"] else root

        def moved(value: str | list[int]) -> str:
            # A search path or a script may name the snapshot anywhere.
            return text(value).replace(root, copy) if root else text(value)

        env = {name: moved(value) for name, value in plan["env"].items() if not NODES_OWN.fullmatch(name)}
        addresses = "\n".join(other["address"] for other in self.state["ranks"])
        for prefix in ("SKYPILOT_", "SKYPILOT_SETUP_"):
            env.update({f"{prefix}NODE_RANK": str(rank["rank"]), f"{prefix}NODE_IPS": addresses})
        env.update(dict.fromkeys(GPU_VARIABLES, ",".join(rank["gpus"])))
        steps = {phase: [[moved(word) for word in argv] for argv in plan[phase]] for phase in ("setup", "run")}
        same = {"program": text(plan["program"]), "umask": plan["umask"], "grace_ms": plan["grace_ms"]}
        return {"env": env, "cwd": moved(plan["cwd"]), **steps, **same}

    def send_files(self, root: str, rank: Json, actor: Any) -> str:
        copy, is_needed = self.get(actor.begin_copy.remote(f"{Path(root).name}-{rank['rank']}"))[0]
        if is_needed:
            with subprocess.Popen(["tar", "-cf", "-", "."], cwd=root, stdout=subprocess.PIPE) as tar:
                assert tar.stdout
                while piece := tar.stdout.read(8 * PIECE):
                    self.get(actor.receive.remote(piece))
            if tar.returncode > 1:
                raise Failure(f"tar cannot read the workdir in {root}")
            self.get(actor.receive.remote(b""))
        return str(copy)

    def print(self, rank: Json, news: Json) -> None:
        """Marks each line, and each frame of a progress bar. The rest of a line waits in the state, as Latin-1."""
        data, rank["exit_code"] = rank["rest"].encode("latin-1") + news["data"], news["code"]
        lines = data.splitlines(keepends=True)
        is_open = bool(lines) and not lines[-1].endswith(b"\n") and len(lines[-1]) < LONGEST_LINE
        rest = lines.pop() if is_open and not news["gone"] else b""
        if lines and not lines[-1].endswith(b"\n"):
            lines[-1] += b"\n"
        self.say(b"".join(b"[rank %d] %s" % (rank["rank"], line) for line in lines))
        if data:
            rank.update(offset=rank["offset"] + len(news["data"]), rest=rest.decode("latin-1"))
            self.write("state", self.state)
        if news["unclosed"]:
            self.announce(unclosed=f"rank {rank['rank']} on {rank['address']}: {news['unclosed']}")
        elif news["is_closing"] and self.state.get("activity") != self.report.get("activity"):
            self.announce(activity=self.state["activity"])

    def follow(self, actors: list[Any]) -> None:
        ranks, ready = self.state["ranks"], set()
        asked = {actor.look.remote(rank["name"], 0, False): rank for rank, actor in zip(ranks, actors)}
        while asked and not self.was_told:
            for answered in self.ray.wait(list(asked), timeout=0.2)[0]:
                rank = asked.pop(answered)
                number, who = rank["rank"], f"rank {rank['rank']} on {rank['address']}"
                try:
                    news = self.ray.get(answered)
                except self.ray.exceptions.RayActorError:
                    raise Failure(f"the Ray worker of {who} died") from None
                self.print(rank, news)
                if news["gone"] and (news["code"] != 0 or not news["ready"]):
                    what = "" if news["ready"] else "the setup of "
                    raise Failure(f"{what}{who} exited with code {news['code']}", news["code"] or 1)
                if news["ready"] and number not in ready:
                    ready.add(number)
                    if len(ready) == len(ranks):
                        self.announce(phase="Run")
                        for actor in actors:
                            actor.proceed.remote()
                if not news["gone"]:
                    asked[actors[number].look.remote(rank["name"], rank["offset"], news["ready"])] = rank
        if asked:
            raise Failure("cancelled", 143)

    def settle(self) -> None:
        self.state = json.loads(Path(text(self.plan["state"])).read_text())
        with contextlib.suppress(OSError, ValueError):
            self.report = json.loads(Path(text(self.plan["report"])).read_text())
        grace = 0 if "HEADLET_FORCED" in os.environ else self.plan["grace_ms"] / 1000
        try:
            self.connect()
        except ConnectionError:
            # Ranks whose Ray has died are being ended by `headlet contain`.
            time.sleep(grace * any(not rank.get("is_over") for rank in self.state.get("ranks", [])))
            os.remove(text(self.plan["state"]))
            raise
        self.release(grace)

    def release(self, grace: float) -> None:
        """Ends every rank, and only then gives back what was taken."""
        self.end_ranks(grace)
        with contextlib.suppress(KeyError, ValueError):
            self.ray.util.remove_placement_group(self.ray.util.get_placement_group(self.state["group"]))
        with contextlib.suppress(KeyError, ValueError):
            self.ray.kill(self.ray.get_actor(self.state["holder"]))
        os.remove(text(self.plan["state"]))

    def end_ranks(self, grace: float) -> None:
        kill_at, lost, tidying = time.monotonic() + grace, [], []
        give_up_at = self.must_end_at - TIME_TO_RELEASE
        hurry = signal.SIGQUIT if math.isinf(give_up_at) else signal.SIGUSR2

        def call(rank: Json, function: Any, *arguments: Any) -> Any:
            """Through the rank's actor while it lives, since a task must wait for Ray to start a worker."""
            if rank["rank"] in self.actors:
                return getattr(self.actors[rank["rank"]], function.__name__).remote(rank["name"], *arguments)
            task = self.ray.remote(num_cpus=0, scheduling_strategy=self.on(rank["node"]))(function)
            return task.remote(rank["name"], *arguments)

        def ask(rank: Json) -> tuple[Any, tuple[Json, float]]:
            order = signal.SIGTERM if time.monotonic() < kill_at else hurry
            question = call(rank, look, rank["offset"], rank.get("ready", False), int(order))
            return question, (rank, time.monotonic() + NODE_PATIENCE)

        asked = dict(ask(rank) for rank in self.state.get("ranks", []) if not rank.get("is_over"))
        while asked and time.monotonic() < give_up_at:
            answered = self.ray.wait(list(asked), timeout=0.2)[0]
            for question in answered or [question for question, (_, due) in asked.items() if due < time.monotonic()]:
                rank, _ = asked.pop(question)
                try:
                    news = self.ray.get(question, timeout=0 if not answered else None)
                except self.ray.exceptions.RayError:
                    if self.actors.pop(rank["rank"], None) and answered:
                        asked.update([ask(rank)])
                    else:
                        lost.append(f"{rank['address']} (rank {rank['rank']})")
                    continue
                rank.update(ready=news["ready"], is_over=news["gone"])
                self.print(rank, news)
                if news["gone"]:
                    self.write("state", self.state)
                    tidying.append(call(rank, forget))
                else:
                    asked.update([ask(rank)])
        patience = max(0, min(NODE_PATIENCE, give_up_at - time.monotonic()))
        self.ray.wait(tidying, num_returns=len(tidying), timeout=patience) if tidying else None
        if asked:
            late = ", ".join(f"{rank['address']} (rank {rank['rank']})" for rank, _ in asked.values())
            self.report["warning"] = f"the forced cancel did not wait for {late}, where processes may be left"
            if self.state.get("activity"):
                self.report["unclosed"] = f"unless it has finished since on {late}, {self.state.get('failure')}"
            self.write("report", self.report)
        if lost:
            self.report["warning"] = f"cannot reach {', '.join(lost)}, where processes may be left"
            self.write("report", self.report)
            # If only Ray has died there, `headlet contain` is ending the rank by itself.
            time.sleep(max(0, kill_at - time.monotonic()))


class Lookout:
    """Ray lets a group wait for ever for nodes that are gone, and every later gang would wait behind it."""

    def __init__(self, bundle: Json, needed: int) -> None:
        self.bundle, self.needed = bundle, needed
        self.looked_at = self.possible_at = time.monotonic()
        self.seen = self.able(live_nodes())

    def holds(self, resources: Json) -> bool:
        return all(resources.get(name, 0) >= amount for name, amount in self.bundle.items())

    def able(self, nodes: list[Json]) -> dict[str, str]:
        return {node["NodeID"]: node["NodeManagerAddress"] for node in nodes if self.holds(node["Resources"])}

    def lost(self) -> str:
        able = self.able(live_nodes())
        return ", ".join(sorted({address for node, address in self.seen.items() if node not in able}, key=padded))

    def may_grow_enough(self, cluster: Json) -> bool:
        """Ray's autoscaler adds a node only for resources that its type declares."""
        pools = {pool["name"]: pool["most"] for pool in cluster["pools"] if self.holds(pool["resources"])}
        others = sum(self.holds(node["resources"]) and node["pool"] not in pools for node in cluster["nodes"])
        most = others + min(sum(pools.values()), math.inf if cluster["cap"] is None else cluster["cap"])
        return bool(most >= self.needed or cluster["has_operator"] or cluster["is_growing"] or cluster["problem"])

    def check(self) -> None:
        now = time.monotonic()
        if now < self.looked_at + SURVEY_INTERVAL:
            return
        self.looked_at, nodes = now, live_nodes()
        able = self.able(nodes)
        self.seen.update(able)
        if len(able) >= self.needed or self.may_grow_enough(survey(nodes)):
            self.possible_at = now
        elif now > self.possible_at + NODE_PATIENCE:
            lost = self.lost()
            short = f"has only {len(able)} of the {self.needed} nodes that the gang needs, and cannot add the rest"
            raise Failure(f"Ray has lost {lost}, so it {short}" if lost else f"Ray {short}")


def live_nodes() -> list[Json]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def autoscaler_config() -> Json:
    """That of Ray's own autoscaler, if it runs on this machine. Another cluster's may run here too."""
    import ray
    import yaml

    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command = os.fsdecode((process / "cmdline").read_bytes())
        except OSError:
            continue
        found = re.search(r"monitor\.py\0.*--autoscaling-config=([^\0]+)", command)
        served = re.search(r"--gcs-address=[^\0]*:([0-9]+)", command)
        if found and (not served or served[1] == port):
            # `ray up` passes a path that begins with `~`.
            return dict(yaml.safe_load((process / "cwd" / os.path.expanduser(found[1])).read_text()))
    return {}


def reported_types() -> dict[str, str]:
    """The type of each machine that the first version of the autoscaler has started, by its address or id."""
    from ray.experimental.internal_kv import _internal_kv_get

    status = json.loads(_internal_kv_get(b"__autoscaling_status") or "{}")
    return dict(status.get("autoscaler_report", {}).get("node_type_mapping") or {})


def likely_pool(resources: Json, pools: list[Json], taken: list[str | None]) -> str | None:
    """A node has what its type declares. Only its memory may come out otherwise."""
    for pool in pools:
        declared = {name: amount for name, amount in pool["resources"].items() if not name.endswith("memory")}
        is_alike = all(resources.get(name, 0) == amount for name, amount in {"GPU": 0, **declared}.items())
        if is_alike and taken.count(pool["name"]) < pool["most"]:
            return str(pool["name"])
    return None


def survey(nodes: list[Json]) -> Json:
    """The nodes, and the types of node that the autoscaler may add, with their limits."""
    try:
        config, problem = autoscaler_config(), None
    except OSError as error:
        config, problem = {}, f"the autoscaler's configuration cannot be read ({error})"
    cap, kinds, pools = config.get("max_workers"), config.get("available_node_types", {}), []
    for name, kind in kinds.items():
        most = kind.get("max_workers", 0 if name == config.get("head_node_type") else cap)
        if most:
            limits = {"least": kind.get("min_workers", 0), "most": most}
            pools.append({"name": name, "resources": kind.get("resources") or {}, **limits})
    # A monitor without a configuration makes up types of its own.
    reported = {machine: name for machine, name in reported_types().items() if name in kinds} if pools else {}
    # The second version labels its nodes instead. What is left in `reported` has yet to join.
    told = [
        reported.pop(node["NodeID"], None)
        or reported.pop(node["NodeManagerAddress"], None)
        or node.get("Labels", {}).get("ray.io/node-group")
        for node in nodes
    ]
    listed: list[Json] = []
    for node, pool in zip(nodes, told):
        resources = node["Resources"]
        if HEAD_RESOURCE in resources:
            pool = None
        elif not any(told):
            pool = likely_pool(resources, pools, [other["pool"] for other in listed])
        listed.append({"name": node["NodeManagerAddress"], "resources": resources, "pool": pool})
    growth = {"has_operator": "RAY_CLUSTER_NAME" in os.environ, "is_growing": bool(reported), "problem": problem}
    return {"nodes": listed, "pools": pools, "cap": cap, **growth}


def main() -> None:
    pieces = sorted(name for name in os.environ if name.startswith("HEADLET_PLAN_"))
    driver, failure = Driver(json.loads("".join(os.environ.pop(name) for name in pieces))), None
    try:
        getattr(driver, sys.argv[1])()
    except Failure as error:
        failure = error
    except Exception as error:
        failure = Failure((str(getattr(error, "cause", None) or error).strip() or repr(error)).splitlines()[-1][:500])
    driver.conclude(failure)


if __name__ == "__main__":
    main()
