"""Writes a sample of everything that release 0.1.0 stores or sends.

    python write_fixtures.py FOLDER

Run it with the Python of an installed checkout of 606ed9d that has the `dev` extra, and with that
checkout on PYTHONPATH. Its imports are that release's, and must not follow the present tree.
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
from cryptography.hazmat.primitives.serialization import Encoding

from placerd.agents.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from placerd.controllers.cpufreq import Limits
from placerd.controllers.limits import SavedLimits
from placerd.core import board
from placerd.core.observation import HopSample, Link, StageSample
from placerd.core.plan import Codec, Route, Stage
from placerd.core.signing import Signer
from placerd.daemon import commands, protocol
from placerd.daemon.command_gate import SignedCommand
from placerd.daemon.config_file import masked, parse_config
from placerd.daemon.install_files import Choices, Layout, configure
from placerd.daemon.learner import LearningPolicy
from placerd.pipeline import callers, codecs, link_messages, messages, tls, wire, wire_arrays
from placerd.pipeline.profiler import profile_model
from placerd.pipeline.store import ModelStore
from tests.support.models import tiny_necked, whole_model

KEY = b"0123456789abcdef" * 4
MODEL_ID = "ab" * 32


def write_json(path, document):
    path.write_bytes(msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n")


def write_limits(folder, scratch):
    limits = {"policy0": Limits(600_000, 1_800_000), "policy4": Limits(408_000, 2_256_000)}
    SavedLimits(Path("/"), folder).save(limits)


def write_model(folder, scratch):
    source = tiny_necked(scratch / "necked.onnx")
    # Git ignores *.onnx.
    shutil.copy(source, folder / "necked.onnx.bin")
    store = ModelStore(folder, 1 << 30)
    graph = store.open(store.add(source))
    profile_model(graph, cache_dir=scratch / "profiles", clock_ratio=0.75)
    shutil.copy(next((scratch / "profiles").iterdir()), folder / "profile.json")
    write_json(folder / "cuts.json", graph.package.cuts)
    rng = np.random.default_rng(0)
    inputs = {
        "input": rng.normal(size=(1, 3, 16, 16)).astype(np.float32),
        "offset": rng.normal(size=(1, 4, 1, 1)).astype(np.float32),
    }
    np.savez(folder / "inputs.npz", **inputs)
    np.savez(folder / "outputs.npz", **whole_model(source)(inputs))


def write_checkpoints(folder, scratch):
    train = [sys.executable, "-m", "placerd.cli", "train", "--steps", "600", "-o", folder]
    subprocess.run(train, check=True, cwd=scratch)
    trained = read_checkpoint(folder / "dqn.safetensors")

    # The learner's file must differ from its starting point, or resuming could not be seen.
    learner = LearningPolicy(folder / "dqn.safetensors", folder / "learner")
    learned = learner.save()
    learner.close()
    shipped = LearningPolicy(None, scratch)._saved
    write_checkpoint(Checkpoint(shipped.network, steps=shipped.steps), learned)

    normaliser = trained.network.normaliser
    noise = np.random.default_rng(0).normal(size=(12, len(normaliser.mean)))
    rows = (normaliser.mean + noise * np.sqrt(normaliser.variance)).astype(np.float32)
    scores = {"trained": trained.network.q_values(rows), "learned": shipped.network.q_values(rows)}
    np.savez(folder / "scores.npz", rows=rows, **scores)


def board_state():
    domain = board.FrequencyDomain(
        name="policy0", frequencies_khz=(600_000, 1_800_000), cpu_count=4
    )
    power = board.PowerModel(idle_w=2.7, busy_w=6.4, clock_exponent=1.5)
    reading = board.Reading(
        temperature_c=71.5,
        actual_khz={"policy0": 600_000},
        limit_khz={"policy0": 1_800_000},
        throttled=("under_voltage",),
        load_ratio=0.5,
        memory_available_bytes=1 << 30,
        power_w=4.25,
        power_source="measured",
    )
    return board.BoardState(
        spec=board.BoardSpec(model="Raspberry Pi 4 Model B", domains=(domain,), power=power),
        reading=reading,
        verdict=board.Verdict(ceiling_ratio=0.5, shedding=True, reason="heat"),
        temperature_limit_c=70.0,
    )


def operator_commands():
    route = Route((Stage("pi1", 0, 2), Stage("pi2", 2, 5, "zstd")), share=0.5)
    special = {
        "pin": commands.SetPin(
            id="7",
            split=2,
            frequency_mhz=1200.0,
            routes=(route,),
            clocks_mhz={"pi2": {"policy0": 600.0}},
            duration_s=30.0,
        ),
        "set": commands.Set(
            id="7",
            objective="energy",
            target_fps=5.0,
            max_latency_ms=None,
            policy="planner",
            temperature_limit_c=65.0,
        ),
    }
    return {name: special.get(name) or kind(id="7") for name, kind in commands.COMMANDS.items()}


def write_mqtt(folder, scratch):
    head, peer = protocol.Stamp("head-nonce", 4000), protocol.Stamp("peer-nonce", 9000)
    state = {"stamp": peer, "board": board_state(), "address": messages.Address("pi2", 10848)}
    model = messages.ModelStatus(
        model_id=MODEL_ID,
        loaded=True,
        ready_spans=((2, 5),),
        failed_spans=((0, 5),),
        session_bytes=4096,
        allowance_bytes=8192,
        timing=messages.Timing(span=(2, 5), time_ms=12.5, clock_ratio=0.5),
        error="too large",
    )
    following = protocol.Following(
        head="pi1", head_nonce=head.nonce, model=model, banned_spans=((1, 2),)
    )
    terms = protocol.Terms(
        service=messages.Service(head="pi1", model_id=MODEL_ID, spans=((2, 5),)),
        clocks=board.ClockRequest(clocks={"policy0": 600_000}, busy=True),
        addresses={"pi3": messages.Address("pi3", 10848)},
    )
    samples = {
        "announce idle": protocol.Announcement(**state),
        "announce head": protocol.Announcement(
            **state, appetite="busy", allowed_peers=("pi1", "pi3"), unusable_peers=("pi3",)
        ),
        "announce peer": protocol.Announcement(**state, appetite="idle", following=following),
        "announce leaving": protocol.Announcement(**state, leaving=True),
        "plan lease": protocol.Offer(head="pi1", stamp=head, answers=peer, terms=terms),
        "plan release": protocol.Offer(head="pi1", stamp=head, answers=peer, terms=None),
    }
    for name, command in operator_commands().items():
        samples[f"command {name}"] = SignedCommand(
            "7", peer, msgspec.Raw(msgspec.json.encode(command))
        )
    document = {}
    for name, message in samples.items():
        topic = protocol.Topics("default").of("pi2", name.split()[0])
        document[name] = {"topic": topic, "payload": Signer(KEY).seal(topic, message).decode()}
    write_json(folder / "signed.json", document)


def framed(header, body=()):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        outbox = wire.Outbox()
        outbox.put(header, body)
        outbox.write(ours)
        return theirs.recv(1 << 16)


def small_tensors():
    return {"scores": np.arange(6, dtype=np.float32).reshape(2, 3) / 4, "mask": np.array([True])}


def write_link(folder, scratch):
    link = link_messages
    hop = {"sender": "pi1", "receiver": "pi2"}
    costs = {"frames": 1, "wire_bytes": 96, "encode_s": 0.25, "decode_s": 0.125}
    trail = link.Trail(
        stages=(StageSample(node="pi1", start=0, end=2, frames=1, compute_s=0.5),),
        hops=(HopSample(**hop, split=2, codec="zstd", **costs),),
        links=(Link(**hop, bandwidth_bytes_per_s=1e7, round_trip_ms=1.5),),
    )
    stages = (Stage("pi1", 0, 2), Stage("pi2", 2, 5, "zstd"))
    preprocessing = messages.Preprocessing(
        resize="letterbox", mean=(0.0, 0.25, 0.5), std=(1.0, 2.0, 4.0), channel_order="bgr"
    )
    tensors = codecs.encode(small_tensors(), "raw")
    samples = [
        (link.Hello("pi2"), ()),
        (link.Ping(1.5, echo_s=0.5, deaf=True, busy=True, bytes_per_s=1e7), ()),
        (link.Probe(), [bytes(32)]),
        (link.Probed(1e7), ()),
        (link.Work(7, "pi1", MODEL_ID, stages, 1, trail), tensors),
        (link.Result(7, trail), tensors),
        (link.Refused(7, "it is too hot"), ()),
        (link.Failed(7, "blocks 2:5 failed"), ()),
        (link.Broken("pi3"), ()),
        (link.Offer(MODEL_ID, 4096, {"input": (1, 3, 16, 16)}, preprocessing), ()),
        (link.Want(1024), ()),
        (link.Chunk(MODEL_ID, 1024), [b"a piece of a model"]),
    ]
    assert {type(message) for message, _ in samples} == set(get_args(link.LinkMessage))
    for message, body in samples:
        content = framed(msgspec.json.encode(message), body)
        (folder / f"{message.__struct_config__.tag}.bin").write_bytes(content)


def write_local_socket(folder, scratch):
    layout, buffers = wire_arrays.pack(small_tensors())
    # The client has no msgspec, and writes its one message by hand.
    header = json.dumps({"type": "frame", "id": 7, "arrays": layout}).encode()
    (folder / "frame.bin").write_bytes(framed(header, buffers))
    samples = [
        (callers.Started(7), ()),
        (callers.Result(7, layout), buffers),
        (callers.Error(7, "the model needs the input 'input'"), ()),
        (callers.Delayed("the model is loading"), ()),
        (callers.Goodbye("it has 128 connections already"), ()),
    ]
    for message, body in samples:
        content = framed(msgspec.json.encode(message), body)
        (folder / f"{message.__struct_config__.tag}.bin").write_bytes(content)


def write_codecs(folder, scratch):
    rng = np.random.default_rng(0)
    tensors = {
        "sparse": np.maximum(rng.normal(-1, 1, (1, 4, 16, 16)), 0).astype(np.float32),
        "dense": rng.normal(1, 0.1, (1, 32, 32)).astype(np.float32),
        "tokens": np.arange(200, dtype=np.int64) % 7,
        "box": np.array([0.1, 0.2, 0.3, 0.4], np.float32),
    }
    decoded = {}
    for codec in get_args(Codec):
        content = b"".join(codecs.encode(tensors, codec))
        (folder / f"{codec}.bin").write_bytes(content)
        for name, array in codecs.decode(content, 1 << 20).items():
            decoded[f"{codec.removesuffix('zstd').strip('_') or 'raw'}.{name}"] = array
    np.savez_compressed(folder / "decoded.npz", **decoded)


def write_tls(folder, scratch):
    certificate = tls._certify(tls._derive_key(KEY, "default"))
    (folder / "certificate.der").write_bytes(certificate.public_bytes(Encoding.DER))


def write_config(folder, scratch):
    layout = Layout(config=scratch / "config.yaml", models=scratch / "models")
    (scratch / "key").write_bytes(KEY)
    (scratch / "password").write_text("secret")
    choices = Choices(
        node_id="pi1",
        broker="pi1.local:1884",
        mqtt_username="placerd",
        mqtt_password_file=scratch / "password",
        key_file=scratch / "key",
        model=tiny_necked(scratch / "necked.onnx"),
    )
    configure(layout, choices)
    text = layout.config.read_text().replace(str(layout.models), str(Layout().models))
    (folder / "config.yaml").write_text(text)
    write_json(folder / "meaning.json", masked(parse_config(text, Layout().config)))


WRITERS = {
    "limits": write_limits,
    "model": write_model,
    "checkpoints": write_checkpoints,
    "mqtt": write_mqtt,
    "link": write_link,
    "local-socket": write_local_socket,
    "codecs": write_codecs,
    "tls": write_tls,
    "config": write_config,
}

if __name__ == "__main__":
    for name, write in WRITERS.items():
        target = Path(sys.argv[1], name).resolve()
        target.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            write(target, Path(scratch))
