import csv
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from placerd.agents.training.runs import plan_runs
from placerd.cli.evaluate import evaluate
from placerd.core.errors import PlacerdError
from placerd.core.observation import Goal
from placerd.core.plan import Plan
from placerd.simulation.boards import PI3
from placerd.simulation.evaluation import rivals
from placerd.simulation.evaluation.claims import check_claims
from placerd.simulation.evaluation.evaluation import (
    ABLATIONS,
    EvaluationSettings,
    entrants_for,
    find_checkpoints,
)
from placerd.simulation.evaluation.report import make_report, tables
from placerd.simulation.evaluation.rivals import Entrant, RivalRun, simulate
from placerd.simulation.evaluation.scores import Estimate, ScoredRun
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.episode import EpisodeSummary, run_episode, summarise
from placerd.simulation.traces import Trace
from tests.support.scenarios import BLOCKS, pis
from tests.support.system import PLACERD
from tests.support.waiting import wait_for

BRIEF = ("--seeds", "1", "--seconds", "3", "--jobs", "1")


def placerd_evaluate(folder, *arguments):
    command = [*PLACERD, "evaluate", *BRIEF, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def own_policy(folder, body):
    path = folder / "mine.py"
    path.write_text(f"class Mine:\n    def decide(self, observation, planner):\n        {body}\n")
    return f"{path}:Mine"


def steps_of(policy, scenario):
    entrant = ABLATIONS.get(policy, Entrant(label=policy, policy=policy))
    return simulate(entrant, scenario, seed=0).steps


def trials(label, watts_by_seed, met_ratio=1.0, delivered_ratio=1.0, scenario="one"):
    figures = {
        "fps": 1,
        "latency_ms": 1,
        "delivered_ratio": delivered_ratio,
        "seconds_over_limit": 0,
        "reward": 0,
    }
    return [
        ScoredRun(
            label=label,
            tuning="default",
            objective="energy",
            scenario=scenario,
            seed=seed,
            summary=EpisodeSummary(watts=watts, target_met_ratio=met_ratio, **figures),
            run=RivalRun([]),
        )
        for seed, watts in enumerate(watts_by_seed)
    ]


def test_it_reports_every_policy_and_keeps_each_step(tmp_path):
    done = placerd_evaluate(tmp_path, "--objective", "energy", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    results = {result["policy"]: result for result in report["results"]}
    assert set(results) >= {"dqn", "planner", "foresight", "local", "fixed", "deal", "random"}
    promised = {"objective", "fps", "latency_ms", "watts", "target_met_ratio", "seconds_over_limit"}
    assert all(result[key] is not None for result in results.values() for key in promised)
    assert (report["source"], len(report["claims"])) == ("simulated", 5)

    folder = tmp_path / "evaluation"
    assert json.loads((folder / "results.json").read_text()) == report
    assert "](energy.png)" in (folder / "report.md").read_text()
    records = list(csv.DictReader((folder / "steps.csv").read_text().splitlines()))
    assert len(records) == len(results) * 6 * 3
    for record in records:
        terms = [float(value) for name, value in record.items() if name.startswith("reward_")]
        assert sum(terms) == pytest.approx(float(record["reward"]), abs=1e-3)


def test_a_users_policy_runs_on_a_users_traces_and_may_print(tmp_path):
    policy = own_policy(tmp_path, "print('hm'); return planner.shortlist()[0].plan")

    def fps(mbps):
        (tmp_path / "link.csv").write_text(f"time_s;mbps\n0;{mbps}\n")
        arguments = ("--policy", policy, "--objective", "throughput", "--traces", "link.csv")
        done = placerd_evaluate(tmp_path, *arguments, "--json")
        return json.loads(done.stdout)["results"][0]["fps"]

    assert fps("900") > 2 * fps("0,1")


def test_a_table_supplies_the_model(tmp_path):
    (tmp_path / "table.csv").write_text(
        "bandwidth_mbps,model_name,split_index,system_inference_throughput_imgs_per_s,"
        "part1_inference_time_s,part2_inference_time_s,network_time_s,"
        "intermediate_data_size_bytes\n939,slow,1,0.2,40,40,0.01,800000\n"
    )
    arguments = ("--policy", "local", "--objective", "throughput", "--table", "table.csv")
    done = placerd_evaluate(tmp_path, *arguments, "--json")
    assert 0.05 < json.loads(done.stdout)["results"][0]["fps"] < 0.2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("return 3", "must return a Plan"),
        ("import os; os._exit(0)", "ended"),
    ],
)
def test_a_failing_policy_is_an_error(tmp_path, body, cause):
    done = placerd_evaluate(tmp_path, "--policy", own_policy(tmp_path, body))
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_a_policy_that_stalls_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(rivals, "STALLED_AFTER_S", 0.05)
    with pytest.raises(PlacerdError, match="gave no plan"):
        steps_of(own_policy(tmp_path, "while True: pass"), pis(duration_s=3))


def test_fixed_is_the_best_split_in_hindsight_under_ondemand():
    good, collapsing = (
        steps_of("fixed", pis(mbps=mbps, duration_s=30))
        for mbps in (1000, Trace((0.0, 3.0), (1000.0, 1.0)))
    )
    assert {(step.split, len(step.plan.clocks)) for step in good} == {(2, 0)}
    assert {step.split for step in collapsing} == {BLOCKS}


def test_foresight_sees_a_link_fail_before_it_does():
    scenario = pis(
        goal=Goal(objective="latency"),
        mbps=Trace.evenly([1000] * 8 + [1] * 2),
        offered_fps=Trace.constant(3),
        head={"kind": PI3},
        duration_s=40,
    )
    seer, planner = (summarise(steps_of(name, scenario)) for name in ("foresight", "planner"))
    assert seer.latency_ms < 0.9 * planner.latency_ms


def test_each_ablation_keeps_one_control():
    scenario = pis(duration_s=5)
    assert all(step.plan.nodes == {"head"} for step in steps_of("dvfs-only", scenario))
    assert not any(step.plan.clocks for step in steps_of("split-only", scenario))


def test_an_interval_follows_students_t():
    estimate = Estimate.of([1, 2, 3, 4, 5])
    assert (estimate.low, estimate.high) == pytest.approx((1.037, 4.963), abs=1e-3)


@pytest.mark.parametrize(
    ("rival", "holds"),
    [
        (trials("planner", [9.95, 9.95, 9.95]), True),
        (trials("planner", [9.8, 9.8, 9.8]), False),
        (trials("random", [11, 11.1, 10.9]), True),
        (trials("random", [9, 11, 14]), False),
        (trials("random", [14]), None),
        (trials("fixed", [12, 12, 12], met_ratio=0.8), True),
        (trials("fixed", [12, 12, 12], met_ratio=1.0), False),
    ],
)
def test_a_claim_holds_only_if_the_runs_bear_it_out(rival, holds):
    (finding,) = check_claims(trials("dqn", [10] * len(rival), met_ratio=0.9) + rival)
    assert finding.holds == holds


def printed_rows(runs):
    """The first row of each table, by column."""
    settings = EvaluationSettings(policies=(), objectives=("energy",), seeds=1, duration_s=1)
    report = make_report(runs, settings, "simulated")
    return [dict(zip(table.header, table.rows[0], strict=True)) for table in tables(report)]


def test_delivery_per_watt_is_not_shown_as_a_saving_of_watts():
    runs = trials("dqn", [11], delivered_ratio=0.88) + trials("planner", [10], delivered_ratio=0.5)
    means, claim, _ = printed_rows(runs)
    assert (means["W"], means["delivered"]) == ("11.00", "88.0%")
    assert means["delivery per watt ÷ planner"] == "1.600"
    assert (claim["measure"], claim["dqn ÷ rival"]) == ("delivery per watt", "1.600")
    assert claim["watts ÷ rival"] == "1.100"


def test_a_mean_comes_with_the_scenarios_behind_it():
    runs = [
        *trials("dqn", [10], scenario="pis"),
        *trials("dqn", [10], scenario="gpu"),
        *trials("local", [20], scenario="pis"),
        *trials("local", [80], scenario="gpu"),
    ]
    _, claim, by_scenario = printed_rows(runs)
    assert claim["dqn ÷ rival"] == "4.000"
    assert (by_scenario["pis"], by_scenario["gpu"]) == ("2.00", "8.00")


def test_checkpoints_are_a_file_a_folder_or_the_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PlacerdError, match="no checkpoint"):
        find_checkpoints(Path("last"), ["dqn"])
    Path("checkpoints").mkdir()
    newer, older = Path("checkpoints/a.safetensors"), Path("checkpoints/b.safetensors")
    newer.touch()
    older.touch()
    os.utime(older, (0, 0))
    assert find_checkpoints(Path("last"), ["dqn"]) == find_checkpoints(newer, ["dqn"]) == (newer,)
    with pytest.raises(PlacerdError, match="none of these policies would load"):
        find_checkpoints(newer, ["planner"])
    entrants = entrants_for(["dqn", "local"], find_checkpoints(Path("checkpoints"), ["dqn"]))
    assert [entrant.label for entrant in entrants] == ["dqn a", "dqn b", "local"]


def test_each_policy_gets_the_checkpoint_that_training_saved_for_it(tmp_path, monkeypatch):
    def given(choice):
        policies = ["dqn", "mine.py:Mine", "local"]
        entrants = entrants_for(policies, find_checkpoints(Path(choice), policies))
        return [entrant.checkpoint for entrant in entrants]

    monkeypatch.chdir(tmp_path)
    Path("checkpoints").mkdir()
    dqn, mine, other = (
        plan_runs(policy, {}, Path("checkpoints"))[0].checkpoint
        for policy in ("dqn", "mine.py:Mine", "mine.py:Miner")
    )
    for path in (dqn, mine, other, Path("renamed.bin")):
        path.touch()

    assert given("last") == given("checkpoints") == [dqn, mine, None]
    assert given(mine) == [None, mine, None]
    assert given("renamed.bin") == [Path("renamed.bin"), Path("renamed.bin"), None]


def test_a_killed_evaluation_leaves_no_worker_behind(tmp_path):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    policy = own_policy(tmp_path, "open('began', 'w'); return planner.shortlist()[0].plan")
    command = [*PLACERD, "evaluate", "--jobs", "1", "--seconds", "3600", "--policy", policy]
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as evaluation:
        try:
            wait_for((tmp_path / "began").exists)
            children = evaluation.children()
        finally:
            evaluation.kill()

    assert children
    wait_for(lambda: all(map(has_ended, children)))


def test_static_is_one_plan_and_no_fixed_clock_on_its_routes_does_better():
    scenario = pis(
        goal=Goal(objective="energy"), offered_fps=Trace.evenly([2, 2, 2, 13, 13]), duration_s=15
    )
    steps = steps_of("static", scenario)
    plan = steps[0].plan

    def merit(khz):
        held = Plan(plan.routes, {name: {"policy0": khz} for name in plan.clocks}, low_floor=True)
        run = run_episode(SimulatedCluster(scenario, 0), lambda _: held, 15)
        return summarise(list(run)).merit("energy")

    assert all(step.plan == plan for step in steps)
    assert summarise(steps).merit("energy") >= max(map(merit, range(600_000, 1_500_001, 100_000)))


def test_untrained_chooses_as_the_planner_does():
    scenario = pis(goal=Goal(objective="latency"), offered_fps=Trace.evenly([2, 15]), duration_s=8)
    assert steps_of("untrained", scenario) == steps_of("planner", scenario)


@pytest.mark.parametrize(
    ("rival", "holds"),
    [
        (trials("deal", [10.2]), [True, True]),
        (trials("deal", [10.05]), [True, False]),
        (trials("untrained", [10.4]), [True, True]),
        (trials("untrained", [10.1]), [True, None]),
        (trials("static", [9.8]), [False]),
    ],
)
def test_under_a_load_other_claims_apply(rival, holds):
    findings = check_claims(trials("dqn", [10]) + rival, under_load=True)
    assert [finding.holds for finding in findings] == holds


def test_a_load_is_replayed_scored_with_a_users_reward_and_checked(tmp_path):
    (tmp_path / "load.csv").write_text("time_s,fps\n0,40\n1,0\n2,0\n")
    (tmp_path / "mine.py").write_text("def seven(observation):\n    return 7\n")
    done = placerd_evaluate(
        tmp_path,
        *("--load", "load.csv", "--load-peak", "60", "--reward", "mine.py:seven"),
        *("--policy", "dqn", "--policy", "deal", "--objective", "energy", "--check", "--json"),
    )
    report = json.loads(done.stdout)
    for result in report["results"]:
        assert 0 < result["delivered_ratio"] < 0.15
        assert result["latency_p95_ms"] > result["latency_ms"]
        assert result["reward"] == pytest.approx(7)
    # Flat out, the DQN computes more frames than `deal`, so it cannot draw fewer watts.
    assert done.returncode == 1
    assert "for energy, watts is" in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("--check", "--policy", "local"),
        ("--load-peak", "2"),
        ("--load", "held-out", "--load-peak", "nan"),
    ],
)
def test_options_that_would_do_nothing_are_refused(arguments):
    assert CliRunner().invoke(evaluate, arguments).exit_code == 2
