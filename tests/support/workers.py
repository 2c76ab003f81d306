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
    ModelInService,
    ModelOrders,
    ModelReport,
    ModelSettings,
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
NAME = "default"


class WorkerRig:
    """One worker, and all that it has said. `model` is the file of the model `default`."""

    def __init__(self, name, folder, *, model=None, key=KEY, listener=None, **settings):
        self.name = name
        self.events = []
        self.report = WorkerReport()
        self.profile = self.revision = None
        settings = {"threads": 1, "report_period_s": 0.1} | settings
        own = {key: settings[key] for key in ModelSettings.__struct_fields__ if key in settings}
        settings = {k: v for k, v in settings.items() if k in WorkerSettings.__struct_fields__}
        models = {NAME: ModelOrders(settings=ModelSettings(path=str(model), **own))}
        self.orders = Orders(models=models, single_model=NAME) if model else Orders()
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
                client_fd=self._local.fileno(),
                link_fd=self._listener.fileno(),
                cluster_key=key,
                **settings,
            ),
            event_type=WorkerEvent,
            on_event=self._note,
            on_exit=self._note_exit,
            pass_fds=(self._local.fileno(), self._listener.fileno()),
        )
        self.child.order(self.orders)

    @property
    def own(self):
        """The latest report on the model `default`."""
        return self.report.models.get(NAME, ModelReport())

    @property
    def served(self):
        """The status of the first model that it serves."""
        return next((models[0] for models in self.report.served.values()), None)

    def service(self, spans=()):
        """What a peer is ordered to do for the model `default`."""
        revision = wait_for(lambda: self.revision, what="the head's profile")
        return Service(
            head=self.name, model_id=revision.model_id, revision=revision.id, spans=spans
        )

    def _note(self, event):
        self.events.append(event)
        if isinstance(event, WorkerReport):
            self.report = event
        elif isinstance(event, ModelInService) and event.name == NAME:
            self.profile, self.revision = event.profile, event.revision
        elif isinstance(event, Profiled):
            self.profile = event.profile

    def _note_exit(self, status):
        self.report = WorkerReport()
        self.exits.append(status)

    def order(self, **changes):
        """Takes the fields of `Orders`, and those of `ModelOrders` for the model `default`."""
        if own := {
            key: changes.pop(key) for key in ModelOrders.__struct_fields__ if key in changes
        }:
            changes["models"] = self.orders.models | {
                NAME: replace(self.orders.models[NAME], **own)
            }
        self.orders = replace(self.orders, **changes)
        self.child.order(self.orders)

    def client(self, **options):
        return Client(self.socket_path, **options)

    def reports(self, since=0):
        return [event for event in self.events[since:] if isinstance(event, WorkerReport)]

    def own_reports(self, since=0):
        return [report.models[NAME] for report in self.reports(since) if NAME in report.models]

    def traffic(self, since=0):
        return sum((report.traffic for report in self.own_reports(since)), Traffic())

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
    service = head.service()
    addresses = {peer.name: peer.address for peer in peers} | (via or {})
    head.order(leased=tuple(addresses), addresses=addresses)
    for peer in peers:
        peer.order(services=(service,), addresses=addresses)
    for peer in peers:
        wait_for(lambda peer=peer: peer.served and peer.served.timing, what="timing")
        wait_for(lambda peer=peer: head.link_to(peer.name), what="a link")


def prepare(head, peers, routes):
    plan = Plan(tuple(routes))
    head.order(prepare=plan.spans_on(head.name))
    for peer in peers:
        peer.order(services=(head.service(plan.spans_on(peer.name)),))

    def is_ready(rig):
        status = rig.own.status if rig is head else rig.served
        return status and set(plan.spans_on(rig.name)) <= set(status.ready_spans)

    wait_for(lambda: all(map(is_ready, [head, *peers])), what="the stages")


def follow(head, peers, *routes):
    """Prepare routes and switch to them. Returns the count of the head's events so far."""
    prepare(head, peers, routes)
    head.order(routes=routes)
    return head.settle()
