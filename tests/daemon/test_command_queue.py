from types import SimpleNamespace

from placerd.core.errors import PlacerdError
from placerd.daemon.command_queue import CommandQueue
from placerd.daemon.commands.commands import Pause, Set
from placerd.daemon.commands.settings import Settings
from placerd.daemon.config.config import Config


def make_queue(settings, models=None):
    return CommandQueue(settings, models, None, config_path=None, status=dict, wake=lambda: None)


def test_commands_that_meet_a_stopping_daemon_are_refused():
    commands, replies = make_queue(Settings(Config())), []
    commands.submit(Pause(id="before"), replies.append)
    commands.close()
    commands.submit(Pause(id="after"), replies.append)
    assert [(reply.id, reply.error) for reply in replies] == [
        ("before", "the daemon is stopping"),
        ("after", "the daemon is stopping"),
    ]


def test_a_policy_that_cannot_start_leaves_no_override_behind():
    def use(*_):
        raise PlacerdError("it cannot start")

    settings, replies = Settings(Config()), []
    commands = make_queue(settings, SimpleNamespace(use_policies=use))
    commands.submit(Set(policy="local", objective="energy"), replies.append)
    commands.submit(Set(target_fps=5), replies.append)
    commands.run_waiting(0)
    commands.send_replies()
    assert [reply.ok for reply in replies] == [False, True]
    assert settings.overrides == {"target_fps": 5}
