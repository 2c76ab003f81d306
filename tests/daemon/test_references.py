"""The command and MQTT references say what the code does."""

from placerd.cli.main import SUBCOMMANDS
from placerd.daemon.commands.commands import COMMANDS
from placerd.daemon.status.status import Status
from tests.test_references import quoted, table


def test_every_subcommand_is_listed():
    assert tuple(table("commands.md", "Subcommand")) == SUBCOMMANDS


def test_every_operator_command_is_listed_with_its_keys():
    listed = {name: set(quoted(row[0])) for name, row in table("commands.md", "Command").items()}
    assert listed == {name: set(kind.__struct_fields__) - {"id"} for name, kind in COMMANDS.items()}


def test_every_field_of_the_state_is_listed():
    listed = [name for names in table("mqtt.md", "Field") for name in quoted(f"`{names}`")]
    assert sorted(listed) == sorted(Status.__struct_fields__)
