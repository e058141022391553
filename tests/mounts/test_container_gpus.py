"""AMD's cards in real containers, from a stand-in for sysfs and /dev."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness import eventually, processes

STAND_IN = """
cd $(mktemp -d -p $LAB/dev); mkdir -p dev class/kfd/kfd/proc
cp -ax /dev/. dev
for kept in pts shm fuse; do mount --bind --make-private /dev/$kept dev/$kept; done
mkdir -p dev/dri; mknod -m 666 dev/kfd c 1 3
for card in 1 2; do
  mknod -m 666 dev/dri/renderD13$card c 1 3
  node=class/kfd/kfd/topology/nodes/$card; mkdir -p $node
  echo 500$card > $node/gpu_id
  printf 'device_id 29857\\ndrm_render_minor 13%s\\n' $card > $node/properties
done
mount --rbind dev /dev; mount --bind class /sys/class
"""


@pytest.fixture
def kfd(user):
    subprocess.run(["bash", "-ec", STAND_IN], check=True)
    user.env["HEADLET_GPUS"] = "all"
    yield Path("/sys/class/kfd/kfd")
    subprocess.run(["umount", "--lazy", "/dev", "/sys/class"], check=True)


def sleepers():
    return [pid for pid, _, arguments in processes() if arguments == "sleep 4321 "]


def test_it_has_only_its_own_card_and_is_no_stranger_there(user, kfd):
    user.await_log(user("submit --gpus 1 -c 'echo up; sleep 300'"), "up")
    look = "echo /dev/kfd* /dev/dri/* $CUDA_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES"
    job = user(f"submit --image tools --gpus MI300X:0.5 -c '{look}; sleep 4321'")
    user.await_log(job, "/dev/kfd /dev/dri/renderD132 0 0")

    eventually(sleepers)
    for pid, card in [(sleepers()[0], 5002), (os.getpid(), 5001)]:
        queue = kfd / f"proc/{pid}/queues/0"
        queue.mkdir(parents=True)
        (queue / "gpuid").write_text(f"{card}\n")
    assert user("run --gpus 0.5 -c 'echo $HIP_VISIBLE_DEVICES'") == "1"
    strangers = [
        [stranger["pid"] for stranger in gpu["strangers"]] for gpu in json.loads(user("info --json"))["gpu_use"]
    ]
    assert strangers == [[os.getpid()], []]
