import pytest

from placerd.core.errors import ConfigError
from placerd.daemon.config.file import load_config
from placerd.daemon.config.reload import merge_reloadable
from placerd.daemon.config.secrets import read_http_token

TWO_MODELS = "models: {cats: {file: m.onnx}, dogs: {file: m.onnx}}\n"
TOKEN = "0123456789abcdef"


@pytest.fixture
def load(tmp_path):
    def load(text, token=b""):
        (tmp_path / "m.onnx").touch()
        (tmp_path / "token").write_bytes(token)
        (tmp_path / "config.yaml").write_text(text)
        return load_config(tmp_path / "config.yaml", check_files=True)

    return load


def test_nothing_is_served_by_default(load):
    config = load("")
    assert (config.http.listen, config.frigate.listen) == (None, None)


@pytest.mark.parametrize("listen", ["127.0.0.1:1", "127.0.1.1:1", "localhost:1", "[::1]:1"])
def test_loopback_needs_no_token(load, listen):
    text = f'{TWO_MODELS}http: {{listen: "{listen}"}}\nfrigate: {{listen: "{listen}", model: dogs}}'
    assert load(text).http.listen == listen


@pytest.mark.parametrize("listen", ["0.0.0.0:1", ":1", "[::]:1", "192.0.2.1:1", "localhost.test:1"])
@pytest.mark.parametrize("section", ["http", "frigate"])
def test_any_other_address_must_be_opened_on_purpose(load, section, listen):
    text = f'pipeline: {{model: m.onnx}}\n{section}:\n  listen: "{listen}"\n'
    with pytest.raises(ConfigError, match=rf":3: {section}\.listen: .*{section}\.open: true"):
        load(text)
    assert getattr(load(text + "  open: true\n"), section).open


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frigate: {listen: 'localhost:1'}", "has no model"),
        (TWO_MODELS + "frigate: {listen: 'localhost:1'}", "set frigate.model to one of cats, dogs"),
        (TWO_MODELS + "frigate: {model: cows}", ":2: frigate.model: .*cows.*cats, dogs"),
    ],
)
def test_frigate_needs_one_model(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    "before",
    [
        "models: {cats: {file: m.onnx}}\nfrigate: {listen: 'localhost:1'}",
        "models: {cows: {file: m.onnx}}\nfrigate: {listen: 'localhost:1', model: cows}",
    ],
)
def test_a_reload_does_not_take_frigates_model_away(load, before):
    after = load(TWO_MODELS + "frigate: {listen: 'localhost:1', model: cats}")
    with pytest.raises(ConfigError, match=r"needs a restart.*frigate\.model"):
        merge_reloadable(load(before), after)
    assert merge_reloadable(after, after) == after


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_token_is_the_same_however_it_was_saved(load, encoding):
    config = load("http: {listen: ':1', token_file: token}", f" {TOKEN}\r\n".encode(encoding))
    assert read_http_token(config) == TOKEN


@pytest.mark.parametrize("token", ["", "short", f"{TOKEN}\n{TOKEN}", f"{TOKEN} é"])
def test_a_file_that_is_no_token_is_refused_without_being_shown(load, token):
    with pytest.raises(ConfigError, match=r"http\.token_file: .*openssl") as refusal:
        load("http: {listen: ':1', token_file: token}", token.encode())
    assert TOKEN not in str(refusal.value)
