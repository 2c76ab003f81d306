import contextlib
import textwrap

import pytest

from placerd.core.plan import Pin, Plan, Route
from placerd.core.planner import Planner
from placerd.daemon.children.policy_process import PolicyProcess
from placerd.daemon.config.config import Config, ControlConfig
from placerd.daemon.planning.policy_host import (
    PROBLEM_CLEARS_AFTER_DECISIONS,
    PolicyHost,
    PolicySlot,
)
from tests.support.observations import make_observation
from tests.support.waiting import wait_for

CUT = Plan((Route.cut("a", "b", 3, 4),))


def write_policy(folder, body):
    """`body` may end the decision itself; otherwise the answer is CUT."""
    path = folder / "mine.py"
    path.write_text(
        "import os, pathlib, time\n"
        "from placerd.core.plan import Plan, Route\n"
        "class Mine:\n"
        "    def decide(self, observation, planner):\n"
        f"{textwrap.indent(body, ' ' * 8)}\n"
        "        return Plan((Route.cut('a', 'b', 3, 4),))\n"
    )
    return f"{path}:Mine"


def patient_host(name, **limits):
    process = PolicyProcess(name, None, **({"answer_within_s": 20.0} | limits))
    return contextlib.closing(PolicyHost(name, policy=process))


def decide(host, **fields):
    observation, planner = make_observation(**fields), Planner()
    planner.observe(observation)
    plan = host.decide(observation, planner)
    assert (plan == planner.shortlist()[0].plan) == (host.active == "planner")
    return plan


def first_problem(host):
    wait_for(lambda: decide(host) and host.problems)
    assert host.active == "planner"
    return str(host.problems[0])


def test_a_users_class_decides_once_it_has_loaded(tmp_path):
    name = write_policy(tmp_path, "assert planner.shortlist()")
    with contextlib.closing(PolicyHost(name)) as host:
        wait_for(lambda: decide(host) == CUT)
        assert host.active == name


def test_the_pin_overrules_a_users_class(tmp_path):
    with patient_host(write_policy(tmp_path, "")) as host:
        wait_for(lambda: decide(host) == CUT)
        assert decide(host, pin=Pin(split=1)).split("a") == 1
        assert host.problems == ()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("return 'left'", "must return a Plan, not str"),
        ("return Plan((Route.whole('mars', 4),))", "no node 'mars'"),
        ("os._exit(3)", "status 3"),
        ("def", "cannot load"),
    ],
)
def test_a_failing_class_gives_way_to_the_planner_and_is_reported(tmp_path, body, cause):
    with patient_host(write_policy(tmp_path, body)) as host:
        assert cause in first_problem(host)


def test_a_missing_file_is_reported(tmp_path):
    with patient_host(f"{tmp_path}/gone.py:Mine") as host:
        assert "does not exist" in first_problem(host)


def test_a_reload_takes_up_a_mended_file_and_leaves_a_working_policy_alone(tmp_path):
    config = Config(control=ControlConfig(policy=write_policy(tmp_path, "def")))
    with contextlib.closing(PolicySlot(config)) as slot:
        assert "cannot load" in first_problem(slot.host)

        slot.use(write_policy(tmp_path, ""), config.agent)
        mended = slot.host
        wait_for(lambda: decide(mended) == CUT and not mended.problems)

        slot.use(config.control.policy, config.agent)
        assert slot.host is mended


def test_a_stalled_class_is_restarted_and_takes_over_again(tmp_path):
    stall_once = (
        f"flag = pathlib.Path({str(tmp_path / 'stalled')!r})\n"
        "if not flag.exists(): flag.touch(); time.sleep(3600)"
    )
    name = write_policy(tmp_path, stall_once)
    with patient_host(name, answer_within_s=0.5, restart_after_s=1.0) as host:
        assert "no answer" in first_problem(host)
        wait_for(lambda: decide(host) == CUT)


def test_the_report_outlasts_a_single_recovery():
    answers = [None, *[CUT] * PROBLEM_CLEARS_AFTER_DECISIONS]

    class Flaky:
        def decide(self, observation, planner):
            return answers.pop(0)

    host = PolicyHost("flaky", policy=Flaky())
    while answers:
        decide(host)
        assert bool(host.problems) == bool(answers)
