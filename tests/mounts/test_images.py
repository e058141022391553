"""Where an image comes from, when it is pulled again, and which engine runs it."""

import os
import uuid

import pytest

from engines import ENGINES, EVERY_ENGINE, assert_gone, engine_user, on


@pytest.fixture
def name():
    return f"team/{uuid.uuid4().hex}"


def build(user, archives, image, version):
    user.shell(f"{user.program} import --change 'ENV VERSION={version}' {archives['tiny']} {image}")


@pytest.fixture
def publish(engines, archives, registry, name):
    """Pushes a version of `name`, and leaves it in no engine."""
    engines("docker")

    def push(version):
        publisher, staged = engine_user("docker"), f"{registry.HOST}/{name}"
        publisher.env["DOCKER_CONFIG"] = str(publisher.directory)
        before = publisher.shell(f"docker images --quiet {staged}")
        build(publisher, archives, staged, version)
        publisher.shell(f"docker login -u {registry.USER} -p {registry.PASSWORD} {registry.HOST}; docker push {staged}")
        pushed = publisher.shell(f"docker images --quiet {staged}:latest")
        publisher.shell(f"[ -z '{before}' ] || docker tag {before} {staged}; docker rmi --force {pushed}")

    return push


def log_in(user, registry):
    login = {"SERVER": registry.HOST, "USERNAME": registry.USER, "PASSWORD": registry.PASSWORD}
    user.env.update({f"SKYPILOT_DOCKER_{name}": value for name, value in login.items()})


def version(user, image):
    return user(f"run --image {image} -c 'echo $VERSION'").splitlines()[-1]


@on(*EVERY_ENGINE)
def test_a_private_image_comes_from_its_server_and_latest_is_kept_current(user, registry, archives, publish, name):
    publish("first")
    build(user, archives, name, "namesake")
    log_in(user, registry)
    assert version(user, name) == "first"
    publish("second")
    assert version(user, f"{name}:latest") == "second"
    stored = user.run(["grep", "-rl", "auths", user.state, f"{user.home}/.docker", user.env["XDG_RUNTIME_DIR"]], None)
    assert stored.stdout == ""
    assert_gone(user)


def test_a_wrong_password_is_named_and_an_empty_one_still_means_the_server(user, registry, publish, name):
    publish("first")
    log_in(user, registry)
    user.env["SKYPILOT_DOCKER_PASSWORD"] = "wrong"
    assert "check SKYPILOT_DOCKER_USERNAME" in user(f"run --image {name} -c :", code=1)
    user.env["SKYPILOT_DOCKER_PASSWORD"] = ""
    assert f"cannot pull {registry.HOST}/{name}" in user(f"run --image {name} -c :", code=1)


def test_an_image_that_was_built_here_is_not_replaced_by_its_namesake(user, registry, archives, publish, name):
    publish("strangers")
    build(user, archives, f"{registry.HOST}/{name}", "mine")
    log_in(user, registry)
    assert user(f"run --image {name} -c 'echo $VERSION'") == "mine"


def test_a_sweep_pulls_once_and_a_registry_that_hangs_leaves_the_image_in_use(user, registry, publish, name):
    publish("first")
    log_in(user, registry)
    version(user, name)
    asked = [registry.requests_for(name)]
    for command in ["run", "submit --array 1-4"]:
        user(f"{command} --image {name} -c :")
        user("wait --all")
        asked.append(registry.requests_for(name))
    assert 0 < asked[2] - asked[1] == asked[1] - asked[0]
    if user.engine == "podman":
        # Without a login, it is the pull that stands still.
        del user.env["SKYPILOT_DOCKER_PASSWORD"]
    with registry.frozen():
        note, printed = user(f"run --image {name} -c 'echo $VERSION'").splitlines()
    assert ("a newer one cannot be pulled" in note, printed) == (True, "first")
    assert_gone(user)


@on("docker")
def test_docker_runs_what_podman_cannot_or_what_only_it_has(user):
    del user.env["HEADLET_CONTAINER_ENGINE"]
    is_dockers = "run --image tiny -c '[ -e /.dockerenv ]'"
    assert user(is_dockers) == ""
    user.shell("podman system migrate")
    user.shell(
        "mkdir bin; printf '#!/bin/sh\\necho no user namespaces >&2; exit 125' > bin/podman; chmod +x bin/podman"
    )
    user.env["PATH"] = f"{user.directory}/bin:{ENGINES}/docker/usr/bin:/usr/bin"
    assert "podman does not work: no user namespaces; using docker" in user(
        is_dockers.replace("tiny", "absent.test/a"), 1
    )
    user(is_dockers)
    user.env["DOCKER_HOST"] = f"unix://{user.directory}/absent"
    assert "container_engine" in user(is_dockers, code=1)


@on("docker")
def test_docker_takes_over_from_a_podman_that_starts_nothing_but_pulls_no_namesake(
    user, registry, archives, publish, name
):
    del user.env["HEADLET_CONTAINER_ENGINE"]
    user.shell("""mkdir bin; cat > bin/podman <<END; chmod +x bin/podman
#!/bin/sh
[ "\\$2" = start ] && echo crun: unknown version >&2 && exit 125
exec /usr/bin/podman "\\$@"
END""")
    user.env["PATH"] = f"{user.directory}/bin:{user.env['PATH']}"
    publish("published")
    log_in(user, registry)
    assert version(user, name) == "published"
    user.shell(f"docker rmi {registry.HOST}/{name}")
    user.shell(f"podman import {archives['tiny']} {registry.HOST}/{name}")
    assert "trying docker" not in user(f"run --image {name} -c :", code=1)
    assert user.shell("podman ps --all --quiet; podman system migrate") == ""


@on("podman-3")
def test_a_podman_that_knows_no_gpus_is_refused_for_them_at_submit(user):
    user.env["HEADLET_GPUS"] = "0-1"
    refusal = user.run(user.words("submit --image tiny --gpus 1 -c :"), code=None)
    assert refusal.returncode != 0
    assert "only since 4.1" in refusal.stderr


@on("podman", "podman-5")
def test_a_cancelled_pull_leaves_no_downloads(user, registry, name):
    before = os.listdir("/var/tmp")
    with registry.frozen():
        job = user(f"submit --image {registry.HOST}/{name} -c :")
        user.await_log(job, "Trying to pull")
        assert len(os.listdir("/var/tmp")) == len(before) + 1
        user(f"cancel {job}")
    assert os.listdir("/var/tmp") == before
