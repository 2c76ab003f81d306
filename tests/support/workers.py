"""Real worker processes, with the test in the place of their control processes."""

import contextlib
import os
import signal
import socket
import tempfile
from pathlib import Path

from msgspec.structs import replace

from placerd.core.observation import Traffic
from placerd.core.plan import Plan
from placerd.pipeline import Client
from placerd.pipeline.protocol.messages import (
    Orders,
    Profiled,
    Service,
    WorkerEvent,
    WorkerReport,
    WorkerSettings,
)
from placerd.support.addresses import Address
from placerd.support.child import Child
from tests.support.waiting import wait_for

KEY = b"k" * 32


class WorkerRig:
    """One worker, and all that it has said."""

    def __init__(self, name, folder, *, model=None, key=KEY, listener=None, **settings):
        self.name = name
        self.events = []
        self.report = WorkerReport()
        self.profile = None
        self.orders = Orders()
        self.exits = []
        self.state_dir = Path(folder) / name
        self.socket_path = f"{folder}/{name}.sock"
        self._local = socket.create_server(self.socket_path, family=socket.AF_UNIX, backlog=256)
        self._listener = listener or socket.create_server(("127.0.0.1", 0))
        self.address = Address(*self._listener.getsockname()[:2])
        self.child = Child(
            "placerd.pipeline.worker.worker",
            settings=WorkerSettings(
                node=name,
                state_dir=str(self.state_dir),
                report_period_s=0.1,
                client_fd=self._local.fileno(),
                link_fd=self._listener.fileno(),
                model_path=model and str(model),
                cluster_key=key,
                **{"threads": 1} | settings,
            ),
            event_type=WorkerEvent,
            on_event=self._note,
            on_exit=self._note_exit,
            pass_fds=(self._local.fileno(), self._listener.fileno()),
        )

    def _note(self, event):
        self.events.append(event)
        if isinstance(event, WorkerReport):
            self.report = event
        elif isinstance(event, Profiled):
            self.profile = event.profile

    def _note_exit(self, status):
        self.report = WorkerReport()
        self.exits.append(status)

    def order(self, **changes):
        self.orders = replace(self.orders, **changes)
        self.child.order(self.orders)

    def client(self, **options):
        return Client(self.socket_path, **options)

    def reports(self, since=0):
        return [event for event in self.events[since:] if isinstance(event, WorkerReport)]

    def traffic(self, since=0):
        return sum((report.traffic for report in self.reports(since)), Traffic())

    def frames_on(self, node, since=0):
        return sum(stage.frames for stage in self.traffic(since).stages if stage.node == node)

    def link_to(self, node):
        pair = (self.name, node)
        return next((x for x in self.report.links if (x.sender, x.receiver) == pair), None)

    def settle(self):
        """Wait until every order given so far shows in a report, and return the events' count."""
        count = len(self.reports())
        wait_for(lambda: len(self.reports()) > count + 1)
        return len(self.events)

    @contextlib.contextmanager
    def frozen(self):
        pid = self.child.pid
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def stop(self):
        self.child.stop()
        self._local.close()
        self._listener.close()


@contextlib.contextmanager
def workers():
    """Gives `start(name, model=...)`. The folder is short, because socket paths have to be."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:

        def start(name, **options):
            rig = WorkerRig(name, folder, **options)
            cleanup.callback(rig.stop)
            rig.child.start()
            return rig

        yield start


def lease(head, *peers, via=None):
    """Do as control does once peers have accepted. `via` gives other addresses for them."""
    model_id = wait_for(lambda: head.profile, what="the head's profile").model_id
    addresses = {peer.name: peer.address for peer in peers} | (via or {})
    head.order(leased=tuple(addresses), addresses=addresses)
    for peer in peers:
        peer.order(
            service=Service(head=head.name, model_id=model_id, spans=()), addresses=addresses
        )
    for peer in peers:
        wait_for(lambda peer=peer: peer.report.served and peer.report.served.timing, what="timing")
        wait_for(lambda peer=peer: head.link_to(peer.name), what="a link")


def prepare(head, peers, routes):
    plan = Plan(tuple(routes))
    head.order(prepare=plan.spans_on(head.name))
    for peer in peers:
        peer.order(service=replace(peer.orders.service, spans=plan.spans_on(peer.name)))

    def is_ready(rig):
        status = rig.report.own if rig is head else rig.report.served
        return status and set(plan.spans_on(rig.name)) <= set(status.ready_spans)

    wait_for(lambda: all(map(is_ready, [head, *peers])), what="the stages")


def follow(head, peers, *routes):
    """Prepare routes and switch to them. Returns the count of the head's events so far."""
    prepare(head, peers, routes)
    head.order(routes=routes)
    return head.settle()
