"""Plan search against brute force, and the promises of the shortlist."""

import itertools
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from placerd.core.board import Verdict
from placerd.core.observation import Goal
from placerd.core.pins import apply_pin
from placerd.core.plan import Pin, Plan, Route, Stage
from placerd.core.search.simplex import maximise
from placerd.core.validation import check_plan, fitting_route, routes_can_run
from tests.support.marks import slow
from tests.support.observations import MB, PI, VM, make_node, make_observation, random_profile
from tests.support.planning import Periods, best_for, planner_for

seeds = st.integers(0, 10_000)


def every_route(observation):
    block_count = observation.profile.block_count
    for length in range(1, len(observation.nodes) + 1):
        for nodes, cuts, codecs in itertools.product(
            itertools.permutations(observation.nodes, length),
            itertools.combinations(range(1, block_count), length - 1),
            itertools.product(("raw", "zstd"), repeat=length),
        ):
            edges = itertools.pairwise((0, *cuts, block_count))
            rows = zip(nodes, edges, codecs, strict=True)
            route = Route(tuple(Stage(node, *span, codec) for node, span, codec in rows))
            if routes_can_run((route,), observation):
                yield route


def random_cluster(rng, count, memory_mb=(2000, 2000)):
    nodes = [
        make_node(
            slowness=rng.uniform(0.4, 2.5) if number else 1.0,
            memory_budget_bytes=rng.randint(*memory_mb) * MB,
        )
        for number in range(count)
    ]
    return {"nodes": nodes, "mbps": [10 ** rng.uniform(0.5, 3) for _ in nodes[1:]]}


def best_vertex(values, usage):
    rows, columns = usage.shape
    best = 0.0
    with_slack = np.hstack((usage, np.eye(rows)))
    for basis in map(list, itertools.combinations(range(columns + rows), rows)):
        if abs(np.linalg.det(with_slack[:, basis])) > 1e-9:
            amounts = np.linalg.solve(with_slack[:, basis], np.ones(rows))
            if (amounts >= -1e-9).all():
                best = max(best, np.concatenate((values, np.zeros(rows)))[basis] @ amounts)
    return best


@given(seeds)
def test_the_simplex_finds_the_best_vertex(seed):
    rng = np.random.default_rng(seed)
    values = rng.uniform(0.5, 1, 6)
    usage = rng.uniform(0, 1, (3, 6)) * (rng.random((3, 6)) < 0.7)
    usage[rng.integers(3, size=6), range(6)] += 0.1
    amounts, prices = maximise(values, usage)
    found = sum(values[column] * amount for column, amount in amounts.items())
    assert found == pytest.approx(best_vertex(values, usage))
    assert prices.sum() == pytest.approx(found)


@pytest.mark.parametrize("seed", range(24))
def test_the_search_matches_the_best_mix_of_every_possible_route(seed):
    rng = random.Random(seed)
    fields = random_cluster(rng, 2 + seed % 3) | {
        "profile": random_profile(seed, 5),
        "goal": Goal(keep_input_local=seed % 2 == 0),
    }
    periods = Periods()
    periods.run(3, **fields)
    found_fps = max(each.prediction.capacity_fps for each in periods.planner.shortlist())

    observation = make_observation(**fields)
    exhaustive = planner_for(observation)
    routes = exhaustive.share_out(list(every_route(observation)))
    assert found_fps >= 0.97 * exhaustive.predict(Plan(routes)).capacity_fps


@pytest.mark.parametrize("seed", [*range(8), *slow(*range(8, 24))])
def test_a_model_too_big_for_any_node_gets_the_best_chain_or_none(seed):
    rng, profile = random.Random(seed), random_profile(seed, 6)
    whole_mb = profile.memory_bytes(0, 6) // MB
    fields = random_cluster(rng, 3 + seed % 2, (whole_mb // 4, whole_mb * 2 // 3))
    observation = make_observation(profile=profile, **fields)
    planner = planner_for(observation)
    rates = [planner.predict(Plan((route,))).capacity_fps for route in every_route(observation)]

    best = Periods().run(6, profile=profile, **fields)
    assert bool(best.plan.routes) == bool(rates) == bool(fitting_route(observation))
    assert best.prediction.capacity_fps >= 0.95 * max(rates, default=0)


@given(seeds, st.integers(1, 7))
def test_adding_a_board_never_makes_the_plan_slower(seed, count):
    cluster = random_cluster(random.Random(seed), count + 1)
    profile = random_profile(seed, 8)
    fewer = best_for(cluster["nodes"][:-1], mbps=cluster["mbps"][:-1], profile=profile)
    more = best_for(**cluster, profile=profile, plan=fewer.plan)
    assert more.prediction.capacity_fps >= 0.999 * fewer.prediction.capacity_fps


def awkward_node(rng, block_count):
    return make_node(
        spec=rng.choice((PI, PI, VM)),
        temperature_c=rng.choice((None, 40.0, 74.0, 90.0)),
        verdict=Verdict(ceiling_ratio=rng.choice((1, 1, 0.6)), shedding=rng.random() < 0.15),
        memory_budget_bytes=rng.choice((0, 40, 90, 2000, 2000)) * MB,
        slowness=10 ** rng.uniform(-2, 1),
        banned_spans=((0, block_count), (rng.randrange(block_count), block_count))[
            : rng.randrange(3)
        ],
        stale=rng.random() < 0.1,
    )


@pytest.mark.parametrize("seed", range(60))
def test_every_candidate_is_valid_distinct_and_pinned_whatever_changes(seed):
    rng, periods = random.Random(seed), Periods()
    block_count = rng.choice((1, 2, 6, 70))
    profile = random_profile(seed, block_count)
    for _ in range(5):
        fields = {
            "nodes": [awkward_node(rng, block_count) for _ in range(rng.choice((1, 2, 3, 8)))],
            "mbps": rng.choice((0.0, 1.0, 100.0, math.inf)),
            "profile": profile,
            "goal": Goal(
                objective=rng.choice(("throughput", "latency", "energy")),
                target_fps=rng.choice((None, 0.1, 1e6)),
                max_latency_ms=rng.choice((None, 1.0, 500.0)),
                transfer_precision=rng.choice(("exact", "int8")),
                keep_input_local=rng.random() < 0.3,
            ),
            "pin": rng.choice(
                (
                    Pin(),
                    Pin(split=rng.randint(0, block_count)),
                    Pin(frequency_khz=1_250_000),
                    Pin(routes=(Route.whole("b", block_count),), clocks={"b": {"policy0": 1}}),
                )
            ),
        }
        periods.run(1, **fields)
        observation, shortlist = make_observation(**fields), periods.planner.shortlist()
        assert 1 <= len(shortlist) <= 15
        assert [c.score for c in shortlist] == sorted((c.score for c in shortlist), reverse=True)
        assert all(a.plan != b.plan for a, b in itertools.combinations(shortlist, 2))
        for candidate in shortlist:
            check_plan(candidate.plan, observation)
            assert apply_pin(candidate.plan, observation) == candidate.plan
            assert np.isfinite([candidate.score, candidate.reward_sustained]).all()
