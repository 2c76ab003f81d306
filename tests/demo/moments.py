"""Made-up recordings of the demo, for testing what is drawn and counted from them."""

from placerd.core.plan import Route
from placerd.daemon.status.status import ModelSummary, PlanStatus
from placerd.demo.record import Moment, Record, SecondCamera
from placerd.demo.story import Story
from tests.support.statuses import head_status, peer_status

STORY = Story(length_s=90, good_link_mbps=100)
BLOCKS = 12


def moment(
    elapsed_s, *, split=5, peer_mhz=1500, peer=None, ceiling_mhz=None, second=None, **changes
):
    plan = PlanStatus(
        split=split,
        routes=(Route.cut("head", "peer", split, BLOCKS),),
        clocks_mhz={"head": {"policy0": 1500.0}, "peer": {"policy0": peer_mhz}},
        predicted=None,
    )
    peers = (peer_status(node="peer", bandwidth_mbps=97.0, **peer or {}),)
    model = ModelSummary(name="model", id="0", blocks=BLOCKS)
    fields = {"node": "head", "model": model, "peers": peers, "plan": plan, "problems": ()}
    return Moment(
        elapsed_s=elapsed_s,
        chapter=STORY.chapter_at(elapsed_s),
        status=head_status(**fields | changes),
        temperature_c={"head": 58.0, "peer": 71.0},
        clock_mhz={"head": 1500, "peer": peer_mhz},
        ceiling_mhz=ceiling_mhz or {},
        fps=30.0,
        delivered=round(30 * elapsed_s),
        wrong=0,
        second=second or SecondCamera(),
    )


def record_of(*moments, model_name="ResNet-18"):
    return Record(STORY, model_name, alone_fps=20.0, moments=list(moments))
