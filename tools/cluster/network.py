"""A network namespace for one replica, joined to the cluster's by a veth pair."""

import os
import subprocess
from ipaddress import IPv4Address
from pathlib import Path

HUB_ADDRESS = "10.255.255.254"
HUB_MAC, REPLICA_MAC, NOBODYS_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02", "02:00:00:00:00:03"


class Network:
    """Its 127.0.0.1 is the cluster's, so Redis and the engines too are reached over the cable.

    The kernel removes it with its last process, and the one that holds it ends when this one does.
    """

    def __init__(self):
        if os.environ.get("ISOLATED_NETWORK") != str(Path("/proc/self/ns/net").readlink()):
            raise ChildProcessError("To cut replicas off, start this command with tools/cluster/isolate.")
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._holder.stdout.readline()
        pid = self._holder.pid
        self.enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        """Goes before a command that is to run inside."""
        # By the process id, so that clusters that run side by side do not collide.
        self.address, self._cable = str(IPv4Address("10.0.0.0") + pid), f"veth{pid}"
        _run(
            f"ip link add {self._cable} address {HUB_MAC} type veth"
            f" peer name {self._cable} address {REPLICA_MAC} netns {pid}"
        )
        self._plug_in(HUB_ADDRESS, self.address)
        self._plug_in(self.address, HUB_ADDRESS, self.enter)
        _run(f"ip route add default via {HUB_ADDRESS}", self.enter)
        self.reconnect()

    def cut_off(self):
        """Packets go to nobody. A link that is down, or a failed ARP request, would give senders an error."""
        self._address_packets(NOBODYS_MAC, NOBODYS_MAC)

    def reconnect(self):
        self._address_packets(REPLICA_MAC, HUB_MAC)

    def close(self):
        self._holder.communicate()

    def _plug_in(self, address, peer, enter=()):
        _run(f"echo 1 > /proc/sys/net/ipv4/conf/{self._cable}/route_localnet", enter)
        _run(f"ip address add {address} peer {peer} dev {self._cable} && ip link set {self._cable} up", enter)

    def _address_packets(self, inward, outward):
        _run(f"ip neighbour replace {self.address} lladdr {inward} dev {self._cable}")
        _run(f"ip neighbour replace {HUB_ADDRESS} lladdr {outward} dev {self._cable}", self.enter)


def _run(line, enter=()):
    done = subprocess.run([*enter, "sh", "-c", line], stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise ChildProcessError(f"`{line}` failed: {done.stderr.strip()}")
