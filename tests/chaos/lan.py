"""Hosts in network namespaces, on one switch, whose packets can be dropped."""

import contextlib
import secrets
import subprocess

from tests.support.shaped_link import End
from tests.support.system import require_program, unavailable


class Lan(contextlib.ExitStack):
    def __init__(self, *names):
        super().__init__()
        self._names = names
        self._prefix = f"placerd-{secrets.token_hex(4)}"
        self.hosts = {}

    def __enter__(self):
        switch = self._add("switch", None)
        switch.run("ip link add switch up type bridge")
        for number, name in enumerate(self._names, start=1):
            host = self.hosts[name] = self._add(name, f"10.77.0.{number}")
            switch.run(f"ip link add port{number} type veth peer name wire netns {host.namespace}")
            switch.run(f"ip link set port{number} master switch up")
            # A decoy that comes first, for the choice of the address to advertise.
            host.run("ip link add docker0 up type bridge")
            host.run("ip address add 172.17.0.1/16 dev docker0")
            host.run(f"ip address add {host.host}/24 dev wire")
            host.run("ip link set wire up")
            host.run("ip link set lo up")
        self._switch = switch
        return self

    @contextlib.contextmanager
    def dropping(self, *matches):
        """Have the switch drop what matches, so that no sender is told."""
        rules = "; ".join(f"{match} drop" for match in matches)
        self._nft(
            f"table bridge fault {{ chain c {{ type filter hook forward priority 0; {rules}; }}; }}"
        )
        try:
            yield
        finally:
            self._nft("delete table bridge fault")

    def _nft(self, script):
        nft = require_program("nft", package="nftables")
        subprocess.run([*self._switch.prefix, nft, "-f", "-"], input=script, text=True, check=True)

    def _add(self, name, address):
        ip, end = require_program("ip", package="iproute2"), End(f"{self._prefix}-{name}", address)
        if subprocess.run([ip, "netns", "add", end.namespace], check=False).returncode:
            unavailable("needs the right to make network namespaces")
        self.callback(subprocess.run, [ip, "netns", "del", end.namespace], check=True)
        return end
