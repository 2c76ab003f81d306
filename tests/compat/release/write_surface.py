"""Writes down what release 0.1.0 offers to other programs.

    python write_surface.py FOLDER

Run it like `write_fixtures.py`, with this repository on PYTHONPATH behind the release's checkout.
"""

import ast
import inspect
import json
import sys
from pathlib import Path

import msgspec
import yaml
from msgspec import inspect as schema

from placerd.daemon.config_file import KEYS, masked, parse_config
from placerd.daemon.config_rules import POLICIES, TASKS
from placerd.daemon.home_assistant import discovery_messages
from placerd.daemon.metric_families import metric_families
from placerd.daemon.protocol import Announcement, Offer
from placerd.daemon.reload import RELOADABLE_KEYS
from placerd.pipeline.link_messages import LinkMessage
from tests.compat import surface
from tests.support.statuses import busy_totals, head_status

CONFIG_PATH = Path("/etc/placerd/config.yaml")
EVERY_KEY = """\
node: {id: porch, state_dir: /srv/state, runtime_dir: /srv/run, log_level: debug}
hardware:
  root: /srv/root
  temperature_sensors: [cpu-thermal, gpu-thermal]
  min_frequency_mhz: 700
  max_frequency_mhz: 1400
  vcgencmd: /opt/vc/bin/vcgencmd
control: {period_s: 0.5, policy: "mine.py:Policy", objective: energy, temperature_limit_c: 65}
agent: {learn: true, checkpoint: mine.safetensors}
pipeline:
  model: birds.onnx
  threads: 3
  target_fps: 12.5
  max_latency_ms: 200
  transfer_precision: int8
  keep_input_local: true
  input_shapes: {input: [1, 3, 224, 224]}
  providers: [CUDAExecutionProvider, CPUExecutionProvider]
  model_cache_mb: 100
  session_cache_mb: 0
source:
  uri: rtsp://camera.local/stream
  max_fps: 5
  task: "mine.py:decode"
  loop: true
  resize: crop
  mean: [0.1, 0.2, 0.3]
  std: [0.4, 0.5, 0.6]
  channel_order: bgr
  labels: birds.txt
  top_k: 2
  min_score: 0.5
  max_overlap: 0.3
cluster:
  name: garden
  key_file: cluster.key
  listen: "[::]:2000"
  advertise: porch.local
  peers: [shed, gate]
mqtt:
  host: broker.local
  port: 8883
  username: placerd
  password_file: mqtt.password
  tls: true
  ca_file: ca.pem
  commands: signed
  home_assistant: true
metrics: {listen: "127.0.0.1:2001"}
"""
HOME_ASSISTANT = "{node: {id: porch}, pipeline: {model: birds.onnx}, source: {uri: pictures}}"


def is_merely_imported(name):
    """Only what a public module defines is promised, though it may later import that instead."""
    _, folder, module, *rest = name.split(".")
    if module not in surface.PUBLIC_MODULES.get(folder, "").split():
        return False
    tree = ast.parse(inspect.getsource(sys.modules[f"placerd.{folder}.{module}"]))
    imports = (node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom))
    return any(rest[0] == (a.asname or a.name.split(".")[0]) for n in imports for a in n.names)


def config():
    given = {f"{name}.{key}" for name, keys in yaml.safe_load(EVERY_KEY).items() for key in keys}
    assert given == set(KEYS)
    defaults = masked(parse_config("", CONFIG_PATH))
    del defaults["node"]["id"]  # The hostname.
    choices = {"control.policy": POLICIES, "source.task": TASKS}
    for key, kind in KEYS.items():
        for each in getattr(kind, "types", [kind]):
            if isinstance(each, schema.LiteralType | schema.NoneType):
                choices[key] = (*choices.get(key, ()), *getattr(each, "values", [None]))
    return {
        "every key": EVERY_KEY,
        "meaning": masked(parse_config(EVERY_KEY, CONFIG_PATH)),
        "defaults": defaults,
        "choices": choices,
        "reloadable": RELOADABLE_KEYS,
    }


def home_assistant():
    messages = discovery_messages(parse_config(HOME_ASSISTANT, CONFIG_PATH))
    ids = {topic: json.loads(payload)["unique_id"] for topic, payload in messages.items()}
    return {"config": HOME_ASSISTANT, "ids": ids}


if __name__ == "__main__":
    names = surface.python_names()
    documents = {
        "python": {name: names[name] for name in names if not is_merely_imported(name)},
        "environments": surface.environments(),
        "command-line": surface.command_line(),
        "metrics": surface.metrics(metric_families(head_status(), busy_totals())),
        "messages": surface.messages(announce=Announcement, plan=Offer, link=LinkMessage),
        "state": msgspec.to_builtins(head_status()),
        "config": config(),
        "home-assistant": home_assistant(),
    }
    folder = Path(sys.argv[1], "surface")
    folder.mkdir(exist_ok=True)
    for name, document in documents.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
