"""Real daemons on cores of their own, and the means to slow them and their link."""

import contextlib
import os
import secrets
from pathlib import Path

import msgspec
import onnx

from benchmarks.pipeline_rounds import client_fps
from placerd.core.observation import Observation
from placerd.core.plan import Route
from tests.support import resnet
from tests.support.cluster import Cluster
from tests.support.shaped_link import ShapedLink

CORES = sorted(os.sched_getaffinity(0))
PERIOD_S = 0.5
QUOTA_PERIOD_US = 10_000
MIN_QUOTA_US = 1000  # The kernel takes no less.
CGROUPS_V1 = Path("/sys/fs/cgroup/cpu")
SLOWING_TRIALS = 6
PICTURES = (resnet.cat_picture(), resnet.coffee_picture())


class Testbed(contextlib.ExitStack):
    """A head and its peers. The client and the broker share the head's core.

    With `shaped`, the peers are in another network namespace, behind `link`. With `core_share`,
    each worker gets only that much of a core, and the kernel may move it between the cores.
    """

    def __init__(self, model, *, peers=1, shaped=False, core_share=None, **pipeline):
        super().__init__()
        self._pipeline = {"model": model, **pipeline}
        self._peers = [f"peer{index}" for index in range(1, peers + 1)]
        self._shaped, self._core_share = shaped, core_share
        self._quotas = []

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        quotas = self._quotas
        if self._core_share:
            quotas += [self._new_quota() for _ in ("head", *self._peers)]
            self._share_cores(self._core_share)
        head_host, peer_host, peer_prefix = "127.0.0.1", "127.0.0.1", ()
        if self._shaped:
            self.link = link = self.enter_context(ShapedLink())
            self.enter_context(link.near.entered())
            head_host, peer_host, peer_prefix = link.near.host, link.far.host, link.far.prefix
        self.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, CORES if quotas else CORES[:1])
        cluster = self.enter_context(Cluster(host=head_host))

        def start(name, host, prefix, **sections):
            listen, control = {"listen": f"{host}:0"}, {"period_s": PERIOD_S}
            return cluster.node(
                name, board=None, prefix=prefix, cluster=listen, control=control, **sections
            )

        self.head = start("head", head_host, (), pipeline=self._pipeline)
        pinned = () if quotas else ("taskset", "--cpu-list", str(CORES[1]))
        self.nodes = [self.head, *(start(n, peer_host, peer_prefix + pinned) for n in self._peers)]
        for node, quota in zip(self.nodes, quotas, strict=False):
            pid = node.wait_until(lambda status: status["worker_pid"])["worker_pid"]
            (quota / "cgroup.procs").write_text(str(pid))
        self.head.wait_for_peers(*self._peers, timeout_s=300)
        name = onnx.load(self._pipeline["model"]).graph.input[0].name
        self.frames = [{name: resnet.picture_inputs(path)["input"]} for path in PICTURES]
        self.block_count = self.observation().profile.block_count
        self.home = Route.whole("head", self.block_count)

    def _new_quota(self):
        root = CGROUPS_V1 if CGROUPS_V1.is_dir() else CGROUPS_V1.parent
        group = root / f"placerd-{secrets.token_hex(4)}"
        group.mkdir()
        self.callback(group.rmdir)
        return group

    def _share_cores(self, core_share):
        self._core_share = core_share
        quota_us = max(round(core_share * QUOTA_PERIOD_US), MIN_QUOTA_US)
        period_us = round(quota_us / core_share)
        if CGROUPS_V1.is_dir():
            limits = {"cfs_period_us": period_us, "cfs_quota_us": quota_us}
        else:
            limits = {"max": f"{quota_us} {period_us}"}
        for group in self._quotas:
            for name, value in limits.items():
                (group / f"cpu.{name}").write_text(str(value))

    def slow_to(self, wanted_fps):
        """Correct every worker's share by the head's real rate, which is not in proportion."""
        for _ in range(SLOWING_TRIALS):
            fps = self.pinned_fps((self.home,), 3)
            if abs(fps / wanted_fps - 1) < 0.03:
                return
            self._share_cores(min(1.0, self._core_share * wanted_fps / fps))

    def observation(self):
        return msgspec.convert(self.head.command("observe"), Observation)

    def cut(self, split, codec="raw"):
        return Route.cut("head", self._peers[0], split, self.block_count, codec)

    def routes(self):
        return msgspec.convert(self.head.status()["plan"]["routes"], tuple[Route, ...])

    def pin(self, *routes):
        self.head.command("pin", routes=msgspec.to_builtins(routes))
        self.head.wait_until(lambda _: self.routes() == routes)

    def pinned_fps(self, routes, seconds):
        self.pin(*routes)
        return client_fps(self.head.socket, self.frames, seconds=seconds)

    def automatic_fps(self, seconds, *, periods=3):
        """With the default policy, which first gets some periods under load to choose its plan."""
        self.head.command("unpin")
        socket, warm_up_s = self.head.socket, periods * PERIOD_S
        return client_fps(socket, self.frames, seconds=seconds, warm_up_s=warm_up_s)


def describe(routes):
    return " + ".join(f"{r.share:.2f} {r.label} {r.stages[-1].codec}" for r in routes)
