"""What placerd is compared with. Each rival is a process that runs for as long as it is told.

As a program this imports nothing of placerd's, so that torchvision's own Python can run it.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

SHAPE = (1, 3, 224, 224)
TIMING_PASSES = 15


class Rival(contextlib.AbstractContextManager):
    def __init__(self, *arguments, python=sys.executable, program=None):
        command = [python, "-P", program.__file__ if program else __file__, *map(str, arguments)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        self.fps(0.2)

    def __exit__(self, *_):
        self._process.communicate()

    def fps(self, seconds):
        print(seconds, file=self._process.stdin)
        return float(self._process.stdout.readline())


def likeliest_torch_cuts(name, count, python):
    ranking = subprocess.check_output([python, "-P", __file__, "cuts", name], text=True)
    return [tuple(line.split()) for line in ranking.splitlines()[:count]]


def together(rivals, seconds):
    with ThreadPoolExecutor(len(rivals)) as pool:
        return sum(pool.map(lambda rival: rival.fps(seconds), rivals))


def rate(step, seconds, clock=time.perf_counter):
    for _ in range(2):
        step()
    started_s, count = clock(), 0
    while (elapsed_s := clock() - started_s) < seconds:
        step()
        count += 1
    return count / elapsed_s


def run_session(path, core):
    import onnxruntime

    os.sched_setaffinity(0, {int(core)})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    frame = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    inputs = {session.get_inputs()[0].name: frame}
    for line in sys.stdin:
        # By CPU time, or the session would pay for the idle daemons that share its core.
        print(rate(lambda: session.run(None, inputs), float(line), time.thread_time), flush=True)


def layer_times_s(layers, frame):
    """The median of several passes, since the machine's speed drifts during any one."""
    passes = []
    for _ in range(TIMING_PASSES):
        tensor, marks_s = frame, [time.thread_time()]
        for layer in layers:
            tensor = layer(tensor)
            marks_s.append(time.thread_time())
        passes.append(np.diff(marks_s))
    return np.median(passes, axis=0)


def torch_layers(name, layout):
    """The model as a row of layers, and a frame for it, both in that memory layout."""
    import torch
    import torchvision

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model = torchvision.models.get_model(name).eval()
    if hasattr(model, "features"):
        layers = [*model.features, torch.nn.AdaptiveAvgPool2d(1)]
    else:
        layers = [model.conv1, model.bn1, model.relu, model.maxpool]
        layers += [*model.layer1, *model.layer2, *model.layer3, *model.layer4, model.avgpool]
    layers += [torch.nn.Flatten(), model.fc if hasattr(model, "fc") else model.classifier]
    form = {"memory_format": getattr(torch, layout)}
    return torch.nn.Sequential(*layers).to(**form), torch.randn(SHAPE).to(**form)


def rank_torch_cuts(name):
    """Print each layout and cut, starting with the one whose longer half is shortest."""
    trials = []
    for layout in ("contiguous_format", "channels_last"):
        times_s = layer_times_s(*torch_layers(name, layout))
        for cut in range(1, len(times_s) - 2):
            trials.append((max(sum(times_s[:cut]), sum(times_s[cut:])), layout, cut))
    for _, layout, cut in sorted(trials):
        print(layout, cut)


def run_torch_pipeline(name, layout, cut, head_core, peer_core):
    """Two processes and a plain TCP socket, with three frames under way."""
    os.sched_setaffinity(0, {int(head_core)})
    whole, frame = torch_layers(name, layout)
    first, second = whole[: int(cut)], whole[int(cut) :]
    middle = first(frame)
    result_bytes = second(middle).numpy().nbytes

    def memory(tensor):
        return tensor.as_strided([tensor.numel()], [1]).numpy()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        if not os.fork():
            os.sched_setaffinity(0, {int(peer_core)})
            link = no_delay(socket.create_connection(listener.getsockname()))
            while link.recv_into(memory(middle), flags=socket.MSG_WAITALL):
                link.sendall(second(middle).numpy())
            os._exit(0)
        link = no_delay(listener.accept()[0])
    room, sender = threading.Semaphore(3), ThreadPoolExecutor(1)

    def collect():
        while link.recv(result_bytes, socket.MSG_WAITALL):
            room.release()

    def step():
        room.acquire()
        sender.submit(link.sendall, memory(first(frame)))

    threading.Thread(target=collect, daemon=True).start()
    for line in sys.stdin:
        step()
        fps = rate(step, float(line))
        with room, room, room:  # The peer's core must be idle before the next contender starts.
            print(fps, flush=True)


def no_delay(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


if __name__ == "__main__":
    programs = {"session": run_session, "torch": run_torch_pipeline, "cuts": rank_torch_cuts}
    programs[sys.argv[1]](*sys.argv[2:])
