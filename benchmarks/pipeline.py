"""How near the pipeline comes to the hardware's limit, with real `placerd run` processes.

Needs two idle cores and, but for `split` and `alone`, root. The client runs on the head's core.
Bare sessions have no client, so `alone` and `limit` give each ratio twice: as measured, and with
the client's CPU time charged to the sessions too. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import io
import itertools
import os
import statistics
import sys
import threading
import time

import psutil
from PIL import Image

from benchmarks.pipeline_rivals import Rival, likeliest_torch_cuts, together
from benchmarks.pipeline_rounds import (
    client_cpu_s,
    compare,
    compare_with_client,
    interleave,
    run_parts,
    verdict,
)
from benchmarks.pipeline_testbed import CORES, PERIOD_S, PICTURES, Testbed, describe
from placerd.core.plan import Route
from placerd.pipeline import Client
from tests.pipeline.model.test_zoo import exported
from tests.support.models import assert_same_outputs, whole_model
from tests.support.resnet import pretrained_resnet18
from tests.support.waiting import wait_for

MODELS = ("resnet18", "resnet50", "mobilenet_v2")
RATES_MBPS = (350, 50, 10, 2)
SLOW_FPS = 5


def model_path(name):
    if name == "resnet18":
        return pretrained_resnet18()
    return exported(name, f"torchvision:{name}", "--untrained")


def best_of(bed, plans):
    """The fastest of some plans, after heats and a final whose figures are not used again."""
    finalists = sorted(plans, key=lambda routes: bed.pinned_fps(routes, 0.7))[-3:]
    # In turns, because the machine's speed drifts by more than neighbouring cuts differ.
    totals = dict.fromkeys(finalists, 0.0)
    for routes in 4 * finalists:
        totals[routes] += bed.pinned_fps(routes, 0.7)
    return max(totals, key=totals.get)


def balanced_splits(profile, count):
    def longer_half_ms(split):
        return max(profile.time_ms(0, split), profile.time_ms(split, profile.block_count))

    return sorted(range(1, profile.block_count), key=longer_half_ms)[:count]


def split(options):
    """Two nodes, cut inside the model, against one ONNX Runtime session."""
    path, seconds = model_path("resnet18"), 1.5 * options.seconds
    with Rival("session", path, CORES[0]) as session, Testbed(path) as bed:
        splits = balanced_splits(bed.observation().profile, 3)
        routes = best_of(bed, [(bed.cut(split),) for split in splits])
        print(f"  {describe(routes)}")
        contenders = {
            "two nodes": lambda: bed.pinned_fps(routes, seconds),
            "one session": lambda: session.fps(seconds),
        }
        rates = interleave(contenders, options.rounds)
        client_s = client_cpu_s(bed.head.socket, bed.frames)
        yield compare_with_client(rates, *contenders, client_s=client_s, cores=1, target=1.6)
        yield compare(rates, *contenders, target=1.6)


def alone(options):
    """One node, through the client, against one ONNX Runtime session."""
    path = model_path("resnet18")
    with Rival("session", path, CORES[0]) as session, Testbed(path, peers=0) as bed:
        bed.automatic_fps(3)
        contenders = {
            "one node": lambda: bed.automatic_fps(options.seconds, periods=0.5),
            "one session": lambda: session.fps(options.seconds),
        }
        rates, client_s = (
            interleave(contenders, options.rounds),
            client_cpu_s(bed.head.socket, bed.frames),
        )
        yield compare_with_client(rates, *contenders, client_s=client_s, cores=1, target=0.95)


def limit(options):
    """Two nodes on a fast link, against two sessions at once and against a PyTorch pipeline."""
    for name in options.models:
        print(f" {name}")
        with contextlib.ExitStack() as stack:
            yield from _limit(name, stack.enter_context, options.rounds, options.seconds)


def _best_torch_pipeline(name, enter):
    """Its most even cuts race in turns, as placerd's fixed plans do."""
    python = os.environ.get("PLACERD_EXPORT_PYTHON", sys.executable)
    cuts = likeliest_torch_cuts(name, 4, python)
    rivals = {cut: enter(Rival("torch", name, *cut, *CORES[:2], python=python)) for cut in cuts}
    totals = dict.fromkeys(cuts, 0.0)
    for cut in 5 * cuts:
        totals[cut] += rivals[cut].fps(0.7)
    best = max(totals, key=totals.get)
    print("  PyTorch is fastest in {}, cut before layer {}".format(*best))
    return rivals[best]


def _limit(name, enter, rounds, seconds):
    path = model_path(name)
    sessions = [enter(Rival("session", path, core)) for core in CORES[:2]]
    torch = _best_torch_pipeline(name, enter)
    bed = enter(Testbed(path, shaped=True))
    bed.automatic_fps(5)
    contenders = {
        "two nodes": lambda: bed.automatic_fps(seconds, periods=1),
        "two sessions": lambda: together(sessions, seconds),
        "PyTorch pipeline": lambda: torch.fps(seconds),
    }
    rates = interleave(contenders, rounds)
    print(f"  last plan: {describe(bed.routes())}")
    charge = {"client_s": client_cpu_s(bed.head.socket, bed.frames), "cores": 2}
    target = 0.85 if name == "mobilenet_v2" else 0.9
    yield compare_with_client(rates, "two nodes", "two sessions", target=target, **charge)
    yield compare(rates, "two nodes", "PyTorch pipeline", target=1.4)


def links(options):
    """The automatic plan against the best of one node, each split, and dealing whole frames."""
    for name in options.models:
        with Testbed(model_path(name), shaped=True) as bed:
            for rate_mbps in RATES_MBPS:
                print(f" {name} at {rate_mbps} Mbit/s")
                bed.link.limit(rate_mbps)
                yield _against_fixed_plans(bed, rate_mbps, options)


def _against_fixed_plans(bed, rate_mbps, options):
    bed.automatic_fps(6)
    rival = best_of(bed, _fixed_plans(bed, rate_mbps))
    contenders = {
        "automatic": lambda: bed.automatic_fps(options.seconds),
        "best fixed": lambda: bed.pinned_fps(rival, options.seconds),
    }
    rates = interleave(contenders, options.rounds)
    bed.automatic_fps(options.seconds)
    print(f"  best fixed: {describe(rival)}\n  automatic:  {describe(bed.routes())}")
    return compare(rates, *contenders, target=0.95)


def _fixed_plans(bed, rate_mbps):
    """All but the splits whose bytes or blocks alone rule out coming near the best of the rest."""
    profile, count = bed.observation().profile, bed.block_count

    def link_ms(split, codec):
        return profile.transfers[split][codec].wire_bytes / (125 * rate_mbps)

    def least_ms(split, codec):
        return max(profile.time_ms(0, split), profile.time_ms(split, count), link_ms(split, codec))

    cuts = list(itertools.product(range(count), ("raw", "zstd")))
    best_ms = min(profile.time_ms(0, count), *(least_ms(*cut) for cut in cuts))
    plans = [(bed.home,), *((bed.cut(*cut),) for cut in cuts if least_ms(*cut) < 1.2 * best_ms)]
    for codec in ("raw", "zstd"):
        home_ms = profile.time_ms(0, count)
        away = home_ms / (home_ms + least_ms(0, codec))
        plans.append((Route(bed.home.stages, 1 - away), Route(bed.cut(0, codec).stages, away)))
    return plans


def slow(options):
    """Two nodes of 5 frames/s each at 10 Mbit/s, against one: with int8, and with JPEG frames."""
    path = model_path("resnet18")
    with Rival("session", path, CORES[0]) as session:
        share = SLOW_FPS / session.fps(3)
    for label, precision in (("int8", "int8"), ("JPEG", "exact")):
        print(f" {label}")
        with Testbed(path, shaped=True, core_share=share, transfer_precision=precision) as bed:
            bed.link.limit(10)
            if label == "JPEG":
                bed.frames = list(map(_as_jpeg, PICTURES))
            bed.slow_to(SLOW_FPS)
            rates = _against_home(bed, "two nodes", options)
            one_fps = statistics.mean(rates["one node"])
            yield verdict(f"one node at {one_fps:.2f} frames/s", abs(one_fps / SLOW_FPS - 1) < 0.1)
            yield compare(rates, "two nodes", "one node", target=1.6)


def _as_jpeg(path):
    file = io.BytesIO()
    Image.open(path).convert("RGB").resize((640, 480)).save(file, "JPEG", quality=85)
    return file.getvalue()


def four(options):
    """Four nodes against one, each worker with 0.35 of a core."""
    for name in options.models:
        print(f" {name}")
        with Testbed(model_path(name), peers=3, shaped=True, core_share=0.35) as bed:
            rates = _against_home(bed, "four nodes", options)
            yield compare(rates, "four nodes", "one node", target=3.2)


def _against_home(bed, name, options):
    bed.automatic_fps(20)
    contenders = {
        name: lambda: bed.automatic_fps(2 * options.seconds),
        "one node": lambda: bed.pinned_fps((bed.home,), options.seconds),
    }
    rates = interleave(contenders, options.rounds)
    bed.automatic_fps(options.seconds)
    print(f"  last plan: {describe(bed.routes())}")
    return rates


@contextlib.contextmanager
def _checked_load(bed, path):
    """Streams 23 different frames in turn. Gives the counts of those sent and those right."""
    [(name, pixels)] = bed.frames[0].items()
    frames = [{name: pixels * (1 + index / 20)} for index in range(23)]
    expected, stop, counts = list(map(whole_model(path), frames)), threading.Event(), [0, 0]

    def source():
        while not stop.is_set():
            counts[0] += 1
            yield frames[(counts[0] - 1) % len(frames)]

    def run():
        with Client(bed.head.socket) as client:
            for outputs, wanted in zip(client.stream(source()), itertools.cycle(expected)):
                assert_same_outputs(outputs, wanted)
                counts[1] += 1

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield counts
    finally:
        stop.set()
        thread.join()


def changes(options):
    """Re-splits under load, and the answer to a tenfold fall in bandwidth."""
    for name in options.models:
        print(f" {name}")
        yield from _changes(model_path(name), options.rounds)


def _all_right(label, sent, right):
    return verdict(f"{label}: {right} of {sent} frames right", right == sent > 0)


def _wait_for_a_new_frame(counts):
    """Pins can follow each other so fast that a plan would otherwise carry no frame at all."""
    sent = counts[0]
    wait_for(lambda: counts[1] > sent, what="the answer to a frame sent after the pin")


def _changes(path, rounds):
    count = 10 * rounds
    with Testbed(path, shaped=True) as bed:
        workers = [psutil.Process(node.status()["worker_pid"]) for node in bed.nodes]
        processes = [*workers, *(worker.parent() for worker in workers)]
        cuts = itertools.cycle(map(bed.cut, range(0, bed.block_count + 1, 3)))
        memory_mb = []
        with _checked_load(bed, path) as counts:
            for route in itertools.islice(cuts, count):
                bed.pin(route)
                _wait_for_a_new_frame(counts)
                memory_mb.append(sum(each.memory_info().rss for each in processes) / 1e6)
        yield _all_right(f"{count} re-splits", *counts)
        early, late = max(memory_mb[: count // 2]), max(memory_mb[count // 2 :])
        yield verdict(f"peak memory by half: {early:.0f}, {late:.0f} MB", late < 1.05 * early)

        home_fps = bed.pinned_fps((bed.home,), 2)
        bed.head.command("unpin")
        with _checked_load(bed, path) as counts:
            periods = [_periods_to_answer(bed, home_fps) for _ in range(rounds)]
        yield _all_right(f"{rounds} falls from 100 to 10 Mbit/s", *counts)
        figures = f"median {statistics.median(periods):.1f}, worst {max(periods):.1f}"
        yield verdict(f"periods to answer: {figures}", max(periods) <= 5)


def _periods_to_answer(bed, home_fps):
    """Until the plan in force can match one node within 10 Mbit/s, give or take a quarter.

    Not at its predicted rate, which falls with the link even if the plan stays as it is.
    """

    def planned_mbps():
        transfers = bed.observation().profile.transfers
        frame_bytes = sum(
            route.share * transfers[stage.start][stage.codec].wire_bytes
            for route in bed.routes()
            for stage in route.stages
            if stage.node != "head"
        )
        time.sleep(PERIOD_S / 10)  # Asking any faster would take the head's core.
        return frame_bytes * home_fps / 125_000

    bed.link.limit(100)
    wait_for(lambda: planned_mbps() > 20, what="a plan that uses the link")
    time.sleep(4 * PERIOD_S)
    bed.link.limit(10)
    fell_s = time.monotonic()
    wait_for(lambda: planned_mbps() < 12.5, what="a plan for the slower link")
    return (time.monotonic() - fell_s) / PERIOD_S


PARTS = {part.__name__: part for part in (split, alone, limit, links, slow, changes, four)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=MODELS,
        help="`split`, `alone` and `slow` ignore this",
    )
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=1.0, help="of one contender in one round")
    options = parser.parse_args()
    if len(CORES) < 2:
        parser.error("needs two cores")
    return run_parts(PARTS, options)


if __name__ == "__main__":
    sys.exit(main())
