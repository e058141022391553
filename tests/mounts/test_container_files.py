"""A container reads what its user can, and what it makes is the user's. Nothing else changes hands."""

import os

from engines import EVERY_ENGINE, TEAM, assert_gone, on

STRANGER = 4321


def owners(folder):
    found = (path for path in folder.rglob("*") if "state" not in path.relative_to(folder).parts)
    return {str(path.relative_to(folder)): path.lstat().st_uid for path in found}


@on(*EVERY_ENGINE)
def test_a_job_has_its_users_groups(user):
    data = user.directory / "data"
    data.mkdir(mode=0o750)
    os.chown(data, STRANGER, TEAM)
    (data / "set").write_text("samples")
    assert user("run --image tiny -- cat data/set") == "samples"
    if user.engine == "docker":
        # Its root reads that anyway, but not on NFS.
        assert {*user.ids["extra_groups"]} <= {*map(int, user("run --image tiny -- id -G").split())}


@on(*EVERY_ENGINE)
def test_the_user_owns_what_the_job_made_and_can_delete_its_storage(user):
    user.task("""
        resources: {image_id: 'docker:tools'}
        volumes: {/kept: kept}
        run: |
          mkdir -p out/deep /kept/a/b; touch out/deep/"it's $(echo -e 'a\\nb')" /kept/a/b/file; ln -s /bin out/link
          (umask 077; mkdir -p closed/closed; touch closed/closed/file)
          mkdir /archive; touch -d 2020-01-01 /archive/file /archive
          chown -R 1234:1234 /archive /kept/a; cp -a /archive .
    """)
    assert user("run task.yaml") == ""
    made = owners(user.directory)
    assert {"closed/closed/file", "archive/file", "out/link"} < {*made}
    assert [name for name, owner in made.items() if owner != user.ids["user"]] == ["task.yaml"]
    user("storage delete kept")
    assert_gone(user)


def test_a_forced_cancel_gives_the_jobs_files_to_the_user_and_nobody_elses(user):
    folder = user.directory
    (folder / "public").mkdir()
    (folder / "public").chmod(0o1777)
    (folder / "roots-old").write_text("")
    (folder / "roots-old").chmod(0o666)
    script = "echo more >> roots-old; ln roots-old linked; ln -s roots-old link"
    job = user(f"submit --image tiny -c '{script}; mkdir out; touch out/file; echo up; sleep 300'")
    user.await_log(job, "up")
    (folder / "roots-new").write_text("")
    (folder / "public/strangers").touch()
    os.utime(folder / "public/strangers", (0, 0))
    os.chown(folder / "public/strangers", STRANGER, STRANGER)
    user(f"cancel --force {job}")
    found = owners(folder)
    assert {found[name] for name in ["link", "out", "out/file"]} == {user.ids["user"]}
    assert {found[name] for name in ["roots-old", "linked", "roots-new", "public"]} == {0}
    assert found["public/strangers"] == STRANGER
    assert_gone(user)


def test_files_of_a_container_that_still_runs_keep_their_owner(user):
    wait = "echo up; until [ -e {} ]; do sleep 0.05; done"
    short = user(f"submit --image tiny -c '{wait.format('made')}'")
    user.await_log(short, "up")
    database = user(
        f"submit --image tiny -c 'mkdir db; touch db/file; chown 99 db/file; touch made; {wait.format('end')}'"
    )
    user.wait(short)
    assert owners(user.directory)["db/file"] != user.ids["user"]
    (user.directory / "end").touch()
    user.wait(database)
    assert_gone(user)
