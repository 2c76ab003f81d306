"""Small made-up clusters and models, as a planner sees them."""

import random

from placerd.core.board import (
    BoardSpec,
    BoardState,
    FrequencyDomain,
    PowerModel,
    Reading,
    Verdict,
)
from placerd.core.observation import Goal, Link, NodeView, Observation, Traffic
from placerd.core.plan import Plan, Route
from placerd.core.profile import Block, CodecCost, ModelProfile

MB = 1_000_000
TOP_KHZ = 1_500_000
PI = BoardSpec(
    model="Pi",
    domains=(
        FrequencyDomain(
            name="policy0", frequencies_khz=tuple(range(600_000, TOP_KHZ + 1, 100_000)), cpu_count=4
        ),
    ),
    power=PowerModel(idle_w=2.7, busy_w=6.4, clock_exponent=2.0),
)
VM = BoardSpec(model="VM", domains=(), power=PI.power)
# By codec: the size on the wire as a share of the raw size, and ms a raw megabyte to encode.
CODECS = {
    "raw": (1.0, 0.0),
    "zstd": (0.55, 8.0),
    "float16": (0.5, 1.0),
    "float16_zstd": (0.3, 5.0),
    "int8": (0.25, 2.0),
    "int8_zstd": (0.16, 4.0),
}


def make_profile(
    times_ms=(25.0, 25.0, 25.0, 25.0),
    sizes=(600_000, 800_000, 200_000, 100_000, 4_000),
    memory_bytes=None,
):
    """`sizes` are the raw bytes at each split, from the inputs to the results."""
    memory_bytes = memory_bytes or [10 * MB] * len(times_ms)
    blocks = zip(times_ms, sizes[1:], memory_bytes, strict=True)
    return ModelProfile(
        model_id="0" * 64,
        name="model",
        blocks=tuple(Block(time_ms=t, output_bytes=s, memory_bytes=m) for t, s, m in blocks),
        transfers=tuple(
            {
                codec: CodecCost(
                    wire_bytes=round(size * ratio),
                    encode_ms=size / MB * ms,
                    decode_ms=size / MB * ms / 2,
                )
                for codec, (ratio, ms) in CODECS.items()
            }
            for size in sizes
        ),
    )


def random_profile(seed, block_count):
    rng = random.Random(seed)
    return make_profile(
        [rng.uniform(2, 40) for _ in range(block_count)],
        [round(10 ** rng.uniform(4, 6.2)) for _ in range(block_count)] + [4_000],
        [rng.randint(1, 30) * MB for _ in range(block_count)],
    )


def make_node(
    *,
    spec=PI,
    temperature_c=45.0,
    khz=TOP_KHZ,
    limit_khz=None,
    throttled=(),
    load_ratio=0.0,
    verdict=None,
    memory_budget_bytes=2_000 * MB,
    **view,
):
    reading = Reading(
        temperature_c=temperature_c,
        actual_khz={domain.name: khz for domain in spec.domains},
        limit_khz={domain.name: limit_khz or khz for domain in spec.domains},
        throttled=throttled,
        load_ratio=load_ratio,
        memory_available_bytes=memory_budget_bytes,
        power_w=spec.power.power_w(khz / TOP_KHZ, load_ratio),
        power_source="estimated",
    )
    board = BoardState(
        spec=spec, reading=reading, verdict=verdict or Verdict(), temperature_limit_c=75.0
    )
    return NodeView(board=board, memory_budget_bytes=memory_budget_bytes, **view)


def make_links(nodes, mbps):
    """From the first node to each other. `mbps` is one rate, or one for each peer."""
    head, *peers = nodes
    rates = mbps if isinstance(mbps, list) else [mbps] * len(peers)
    return tuple(
        Link(sender=head, receiver=peer, bandwidth_bytes_per_s=rate * MB / 8, round_trip_ms=2.0)
        for peer, rate in zip(peers, rates, strict=True)
    )


def make_observation(nodes=2, *, mbps=1000.0, profile=None, **fields):
    """`nodes` is a count or a list. They are named a, b, c and so on, and a is the head."""
    views = [make_node()] * nodes if isinstance(nodes, int) else nodes
    named = dict(zip("abcdefghij", views, strict=False))
    profile = profile or make_profile()
    defaults = {
        "time_s": 0.0,
        "goal": Goal(),
        "links": make_links(named, mbps),
        "plan": Plan((Route.whole("a", profile.block_count),)),
        "traffic": Traffic(),
    }
    return Observation(head="a", profile=profile, nodes=named, **(defaults | fields))
