"""A Debian machine under qemu, with a shell on a serial port."""

import base64
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import time
import warnings
from pathlib import Path

# Emulation is slow.
PATIENCE = 300
BOOT_PATIENCE = 150
HERE = Path(__file__).parent
ROOT = Path(os.environ["HEADLET_VM_DIR"]) / "root"


def make_disk(disk):
    """Installs headlet and its units as the manual says: for `user`, and for the machine."""
    home = ROOT / "home/user"
    for source, folder in [
        (Path(os.environ["HEADLET"]), home / ".cargo/bin"),
        (HERE / "../../contrib/headlet.service", home / ".config/systemd/user"),
        (Path(os.environ["HEADLET"]), ROOT / "usr/local/bin"),
        (HERE / "../../contrib/headlet-shared.service", ROOT / "etc/systemd/system"),
        (HERE / "guest/control", ROOT / "usr/local/bin"),
        (HERE / "guest/workload", ROOT / "usr/local/bin"),
        (HERE / "guest/control.service", ROOT / "etc/systemd/system"),
    ]:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder)
    (home / ".bash_profile").write_text("PATH=~/.cargo/bin:$PATH\n")
    subprocess.run(["chown", "-R", "1000:1000", home], check=True)
    subprocess.run(["chroot", ROOT, "systemctl", "-q", "add-wants", "multi-user.target", "control.service"], check=True)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", ROOT, disk, "2G"], check=True, stdout=subprocess.DEVNULL)


class Machine:
    def __init__(self, disk, folder):
        self.folder = folder
        self.qemu = None
        subprocess.run(["cp", "--sparse=always", disk, folder / "disk"], check=True)

    def boot(self, init="/sbin/init", counts_instructions=False):
        """With `counts_instructions`, its clock goes by them, and a short program is as short as on a real machine."""
        try:
            self.power_on(init, counts_instructions)
        except TimeoutError:
            # An emulated boot hangs once in a long while. To the disk, another try is one more power cut.
            warnings.warn(f"the machine hung as it booted:\n{self.console()}", stacklevel=2)
            self.cut_power()
            self.power_on(init, counts_instructions)

    def power_on(self, init, counts_instructions):
        self.shell, theirs = socket.socketpair()
        self.shell.settimeout(BOOT_PATIENCE)
        # The kernel has NVMe and ext4 built in, so it needs no initrd.
        options = f"""
            -accel tcg -m 1G -nic none -display none -monitor none -no-reboot {"-icount shift=0" * counts_instructions}
            -kernel {max(ROOT.glob("boot/vmlinuz-*"))}
            -append 'root=/dev/nvme0n1 rw console=ttyS0 no_timer_check panic=-1 init={init}'
            -drive file=disk,format=raw,if=none,id=disk,cache=unsafe -device nvme,drive=disk,serial=1
            -chardev socket,id=shell,fd={theirs.fileno()} -chardev file,id=events,path=events,append=on
            -serial file:console -serial chardev:shell -serial chardev:events
        """
        with theirs:
            words = ["qemu-system-x86_64", *shlex.split(options)]
            self.qemu = subprocess.Popen(words, cwd=self.folder, pass_fds=[theirs.fileno()])
        self.answer()
        self.shell.settimeout(PATIENCE)

    def console(self):
        return (self.folder / "console").read_text(errors="replace")[-4000:]

    def cut_power(self):
        """What the guest has not written to its disk is lost."""
        self.qemu.kill()
        self.qemu.wait()
        self.shell.close()

    def reboot(self):
        self.send("systemctl reboot")
        self.qemu.wait(PATIENCE)
        self.shell.close()
        self.boot()

    def send(self, script):
        self.shell.sendall(base64.b64encode(script.encode()) + b"\n")

    def answer(self):
        received = b""
        while not (end := re.search(rb"@@ (\d+)\n\Z", received[-16:])):
            part = self.shell.recv(1 << 16)
            assert part, "the machine stopped:\n" + self.console()
            received += part
        return int(end[1]), received[: -len(end[0])].decode().strip()

    def root(self, script, code=0):
        self.send(script)
        ended, output = self.answer()
        assert code in (None, ended), f"{script} ended with {ended}: {output}"
        return output

    def user(self, script, code=0, name="user"):
        """Logs in, runs the script, and logs out."""
        return self.root(f"su -l {name} -c {shlex.quote(script)}", code)

    def json(self, command):
        return json.loads(self.user(f"headlet {command} --json"))

    def events(self, kind):
        """The words of each whole line that the guest wrote to its third serial port."""
        text = (self.folder / "events").read_text()
        return [found.split() for found in re.findall(rf"{kind} ([-.\d ]+) END", text)]


def eventually(what, holds):
    give_up = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.02)


def start_job(machine, script="exec sleep 3000", flags=""):
    job = machine.user(f"headlet submit {flags} -c '{script}'")
    eventually("the job", lambda: machine.json(f"status {job}")["pid"])
    return job, machine.json(f"status {job}")["pid"]


def is_alive(machine, pid):
    return machine.root(f"ps -o stat= -p {pid}", code=None)[:1] not in ("", "Z")
