"""Cameras on the loopback interface, each with the habits of a kind that people own."""

import base64
import contextlib
import hashlib
import http.client
import http.server
import io
import itertools
import re
import socket
import socketserver
import struct
import threading
import time
from urllib.request import parse_http_list, parse_keqv_list

import av
import numpy as np
from PIL import Image

from tests.support.sources import write_video


def picture(colour, kind="JPEG"):
    file = io.BytesIO()
    Image.new("RGB", (96, 64), colour).save(file, kind)
    return file.getvalue()


class Camera(socketserver.ThreadingTCPServer):
    """`login` is `user:password`. `start_s` passes before the first picture of each connection."""

    daemon_threads = True

    def __init__(self, handler, *, login=None, digest=False, start_s=0):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.login, self.digest, self.start_s = login, digest, start_s
        self.closed = threading.Event()
        self.challenge = 'Digest realm="cam", nonce="n1"' if digest else 'Basic realm="cam"'

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def finish_request(self, *request):
        with contextlib.suppress(OSError):
            super().finish_request(*request)

    def admits(self, method, authorization):
        if not self.login:
            return True
        kind, _, proof = (authorization or "").partition(" ")
        if not self.digest:
            return kind == "Basic" and base64.b64decode(proof).decode() == self.login
        if kind != "Digest":
            return False
        fields = parse_keqv_list(parse_http_list(proof))
        secret = _md5(self.login.replace(":", ":cam:", 1))
        return fields["response"] == _md5(f"{secret}:n1:{_md5(method + ':' + fields['uri'])}")


def _md5(text):
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


class HttpCamera(Camera):
    """Answers each request with the pieces that `body()` gives, `gap_s` apart."""

    def __init__(self, content_type, body, *, gap_s=0, chunked=False, **options):
        super().__init__(_HttpHandler, **options)
        self.chunked = chunked
        self.content_type, self.body, self.gap_s = content_type, body, gap_s
        self.requests = 0


class _HttpHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        if not camera.admits("GET", self.headers["Authorization"]):
            self.send_response_only(401)
            self.send_header("WWW-Authenticate", camera.challenge)
            self.send_header("Connection", "close")
            self.end_headers()
            return
        camera.requests += 1
        self.send_response_only(200)
        self.send_header("Content-Type", camera.content_type)
        if camera.chunked:
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        camera.closed.wait(camera.start_s)
        for piece in itertools.chain(camera.body(), [b""]):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if camera.chunked else piece)
            if camera.closed.wait(camera.gap_s):
                return


def snapshot_camera(colour, kind="JPEG", **options):
    return HttpCamera(f"image/{kind.lower()}", lambda: [picture(colour, kind)], **options)


def motion_jpeg_camera(colour, *, boundary_first=True, gap_s=0.04, **options):
    """An ESP32 puts the boundary after each part, so that none precedes the first."""
    jpeg = picture(colour)
    part = b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
    part = b"--edge\r\n" + part if boundary_first else part + b"--edge\r\n"
    content_type = "multipart/x-mixed-replace;boundary=edge"
    return HttpCamera(content_type, lambda: itertools.repeat(part), gap_s=gap_s, **options)


def camera_whose_video_stops():
    """MPEG-TS with one second of video and a minute of sound, sent at a few times its speed."""
    file = io.BytesIO()
    with av.open(file, "w", "mpegts") as container:
        video = container.add_stream("mpeg2video", rate=25, width=96, height=64)
        sound = container.add_stream("mp2", rate=16000, layout="mono", bit_rate=32000)
        for _ in range(25):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((64, 96, 3), "u1"))))
        container.mux(video.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 60 * 16000), "i2"), layout="mono")
        silence.sample_rate = 16000
        container.mux(sound.encode(silence))
    return HttpCamera("video/mp2t", lambda: _pieces(file.getvalue()), gap_s=0.05)


def _pieces(transport_stream):
    size = 7 * 188
    return [transport_stream[at : at + size] for at in range(0, len(transport_stream), size)]


def _frames(transport_stream):
    with av.open(io.BytesIO(transport_stream)) as container:
        starts = [packet.pos for packet in container.demux(video=0) if packet.size]
    return [transport_stream[a:b] for a, b in itertools.pairwise([0, *starts[1:], None])]


class RtspCamera(Camera):
    """Serves H.264 of one colour, or the MPEG-TS in `video`, in RTP (RFC 2326).

    With `fps`, it sends that many frames a second, and otherwise 50 packets.
    Asked for TCP, one that has only UDP answers with `tcp_refusal`: an error, or 200 and UDP.
    """

    def __init__(self, colour=None, *, video=None, fps=None, tcp_refusal=None, **options):
        super().__init__(_RtspHandler, **options)
        video = video or write_video(io.BytesIO(), [colour] * 500, format="mpegts").getvalue()
        self.bursts, self.period_s = (_frames(video), 1 / fps) if fps else (_pieces(video), 0.02)
        self.tcp_refusal = tcp_refusal
        self.connection = None
        self.transport = None

    def hang_up(self):
        with contextlib.suppress(OSError, AttributeError):
            self.connection.shutdown(socket.SHUT_RDWR)


class _RtspHandler(socketserver.StreamRequestHandler):
    def handle(self):
        camera = self.server
        camera.connection = self.connection
        while request := self.rfile.readline():
            method, headers = request.split()[0].decode(), http.client.parse_headers(self.rfile)
            status, header, body = self._answer(method, headers)
            lines = [f"RTSP/1.0 {status} -", f"CSeq: {headers['CSeq']}", header]
            self.wfile.write(
                "\r\n".join([*lines, f"Content-Length: {len(body)}", "", body]).encode()
            )
            if (method, status) == ("PLAY", 200):
                camera.closed.wait(camera.start_s)
                self._play()
                return

    def _answer(self, method, headers):
        camera = self.server
        if not camera.admits(method, headers["Authorization"]):
            return 401, f"WWW-Authenticate: {camera.challenge}", ""
        if method == "DESCRIBE":
            return 200, "Session: 1", "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 33\r\n"
        if method != "SETUP":
            return 200, "Session: 1", ""
        camera.transport = headers["Transport"]
        if camera.tcp_refusal and "TCP" in camera.transport:
            return camera.tcp_refusal, "Transport: RTP/AVP;unicast", ""
        return 200, f"Session: 1\r\nTransport: {camera.transport}", ""

    def _play(self):
        camera, numbers = self.server, itertools.count()
        port = re.search(r"client_port=(\d+)", camera.transport)
        started_s = time.monotonic()
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            for beat, burst in enumerate(camera.bursts, 1):
                packets = [
                    struct.pack("!BBHII", 0x80, 33, next(numbers) & 0xFFFF, 3600 * beat, 1) + piece
                    for piece in _pieces(burst)
                ]
                if port:
                    for packet in packets:
                        udp.sendto(packet, ("127.0.0.1", int(port[1])))
                else:
                    self.wfile.write(
                        b"".join(struct.pack("!cBH", b"$", 0, len(p)) + p for p in packets)
                    )
                if camera.closed.wait(started_s + beat * camera.period_s - time.monotonic()):
                    return
