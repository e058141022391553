import subprocess
from pathlib import Path
from urllib.request import urlopen

from engines import EVERY_ENGINE, assert_gone, engine_user, on

SERVER = Path(__file__).parents[1] / "binary/serve/server.c"
SERVICE = """
    service: {readiness_probe: {path: /, initial_delay_seconds: 30}}
    resources: {image_id: 'docker:tiny'}
    run: exec ./server a
"""


def assert_serves(user):
    subprocess.run(["cc", "-static", "-pthread", "-o", user.directory / "server", SERVER], check=True)
    user.task(SERVICE)
    with urlopen(user("serve up task.yaml --name s")) as answer:
        assert answer.read() == b"a 1"
    user("serve down s")


@on(*EVERY_ENGINE)
def test_a_server_in_a_container_is_taken_for_the_replica(user):
    assert_serves(user)
    assert_gone(user)


def test_so_it_is_on_a_shared_agent(engines, shared):
    engines("podman")
    assert_serves(shared[0])
    assert_gone(engine_user("podman"))
