from types import SimpleNamespace

from placerd.core.errors import PlacerdError
from placerd.daemon.command_queue import CommandDesk
from placerd.daemon.commands.commands import Pause, Set
from placerd.daemon.commands.settings import Settings
from placerd.daemon.config.config import Config


def make_desk(settings, head=None):
    return CommandDesk(settings, head, config_path=None, status=dict, wake=lambda: None)


def test_commands_that_meet_a_stopping_daemon_are_refused():
    desk, replies = make_desk(Settings(Config())), []
    desk.submit(Pause(id="before"), replies.append)
    desk.close()
    desk.submit(Pause(id="after"), replies.append)
    assert [(reply.id, reply.error) for reply in replies] == [
        ("before", "the daemon is stopping"),
        ("after", "the daemon is stopping"),
    ]


def test_a_policy_that_cannot_start_leaves_no_override_behind():
    def use(*_):
        raise PlacerdError("it cannot start")

    settings, replies = Settings(Config()), []
    desk = make_desk(settings, SimpleNamespace(policy=SimpleNamespace(use=use)))
    desk.submit(Set(policy="local", objective="energy"), replies.append)
    desk.submit(Set(target_fps=5), replies.append)
    desk.run_waiting(0)
    desk.send_replies()
    assert [reply.ok for reply in replies] == [False, True]
    assert settings.overrides == {"target_fps": 5}
