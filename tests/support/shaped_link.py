"""Two network namespaces, joined by a link whose rate the kernel limits."""

import contextlib
import ctypes
import os
import secrets
import subprocess

from tests.support.system import require_program, unavailable

CLONE_NEWNET = 0x40000000


class End:
    def __init__(self, namespace, host):
        self.namespace, self.host = namespace, host
        self.prefix = (require_program("ip", package="iproute2"), "netns", "exec", namespace)

    def run(self, command):
        program, *arguments = command.split()
        path = require_program(program, package="iproute2")
        subprocess.run([path, "-n", self.namespace, *arguments], check=True, capture_output=True)

    @contextlib.contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile are at this end."""
        with _opened("/proc/thread-self/ns/net") as before:
            with _opened(f"/run/netns/{self.namespace}") as namespace:
                _enter(namespace)
            try:
                yield
            finally:
                _enter(before)


class ShapedLink(contextlib.ExitStack):
    def __enter__(self):
        name = f"placerd-{secrets.token_hex(4)}"
        self.near, self.far = End(f"{name}-a", "10.77.0.1"), End(f"{name}-b", "10.77.0.2")
        ip = require_program("ip", package="iproute2")
        with contextlib.ExitStack() as cleanup:
            for end in (self.near, self.far):
                if subprocess.run([ip, "netns", "add", end.namespace], check=False).returncode:
                    unavailable("needs the right to make network namespaces")
                cleanup.callback(subprocess.run, [ip, "netns", "del", end.namespace], check=True)
            self.near.run(f"ip link add wire type veth peer name wire netns {self.far.namespace}")
            for end in (self.near, self.far):
                end.run(f"ip address add {end.host}/24 dev wire")
                end.run("ip link set wire up")
                end.run("ip link set lo up")
            self.push(cleanup.pop_all())
        return self

    def limit(self, rate_mbps, *, burst_kb=None):
        """In both directions. By default the burst is a millisecond's worth, or two packets."""
        burst = 1024 * burst_kb if burst_kb else max(3200, int(125 * rate_mbps))
        for end in (self.near, self.far):
            end.run(
                f"tc qdisc replace dev wire root tbf rate {rate_mbps}mbit burst {burst} limit 512kb"
            )


@contextlib.contextmanager
def _opened(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _enter(descriptor):
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
