"""One switch that joins the machines to each other and to the cloud's API. Nothing has a default route."""

import subprocess

SWITCH = "switch"


def address(host: int) -> str:
    return f"10.0.0.{host}"


def _hardware_address(host: int) -> str:
    # Fixed, so that the neighbours' ARP entries are still true after a reboot.
    return f"02:00:00:00:00:{host:02x}"


def _ip(*commands: str, inside: int | None = None) -> None:
    enter = ["nsenter", "--net", f"--target={inside}"] if inside else []
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def create(host: int) -> None:
    _ip(
        f"link add name {SWITCH} address {_hardware_address(host)} up type bridge",
        f"address add {address(host)}/24 dev {SWITCH}",
    )


def plug_in(host: int, pid: int) -> None:
    """Gives the network namespace of this process a cable to the switch. It goes when the namespace does."""
    peer = f"name eth0 address {_hardware_address(host)} netns {pid}"
    _ip(f"link add name port{pid} master {SWITCH} up type veth peer {peer}")
    _ip(f"address add {address(host)}/24 dev eth0", "link set eth0 up", inside=pid)
