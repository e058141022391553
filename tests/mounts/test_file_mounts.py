"""A container shares the job's directory with the machine, so what is mounted there must spare the user's files."""

from pathlib import Path


def test_a_mount_in_a_containers_directory_replaces_nothing_and_is_gone_afterwards(user):
    user.shell("mkdir data given; echo mine | tee config > data/mine; echo given > given/file")
    user.task("""
        resources: {image_id: 'docker:tools'}
        file_mounts: {config: given/file, data: given, new/folder: given, /elsewhere: given}
        run: cat config data/* new/folder/file; echo out > data/out; echo kept > /elsewhere/out
    """)
    *seen, note = user("run task.yaml").splitlines()
    assert seen[-4:] == ["given", "given", "mine", "given"]
    assert Path(note.split(" is kept at ")[1].removesuffix(" (1 file)"), "out").read_text() == "kept\n"
    user.shell("[ $(cat config) = mine ] && [ \"$(echo data/*)\" = 'data/mine data/out' ] && [ ! -e new ]")
