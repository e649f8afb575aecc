"""Network cameras and a file server on loopback. Each frame's pixels encode its serial number."""

import base64
import http.server
import re
import socketserver
import ssl
import struct
import subprocess
import threading
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np

SERIAL_BIT_COUNT = 24
PASSWORD = "hunter2"
AUTHORIZATION = base64.b64encode(f"admin:{PASSWORD}".encode())


def make_serial_image(serial):
    """Return a uint8 BGR image, (96, 192, 3), with one stripe for each bit of `serial`."""
    bits = (serial >> np.arange(SERIAL_BIT_COUNT) & 1).astype(np.uint8)
    return np.tile((255 * bits).repeat(8)[None, :, None], (96, 1, 3))


def read_serial(image):
    """Return the serial number in an image from `make_serial_image`."""
    bits = cv2.resize(image, (SERIAL_BIT_COUNT, 1), interpolation=cv2.INTER_AREA)[0, :, 1] > 127
    return int(bits @ (1 << np.arange(SERIAL_BIT_COUNT)))


def encode_h264(frame_count, parameters="bframes=0"):
    """Return (serial, Annex B bytes) for each frame in decoding order. Each sixth is a keyframe."""
    codec = av.CodecContext.create("libx264", "w")
    codec.height, codec.width, _ = make_serial_image(0).shape
    codec.pix_fmt, codec.time_base = "yuv420p", Fraction(1, 25)
    codec.options = {"x264-params": f"keyint=6:scenecut=0:b-adapt=0:bframes=0:{parameters}"}
    video_frames = [
        av.VideoFrame.from_ndarray(make_serial_image(serial), "bgr24")
        for serial in range(frame_count)
    ]
    packets = [packet for frame in [*video_frames, None] for packet in codec.encode(frame)]
    return [(packet.pts, bytes(packet)) for packet in packets]


def wait_until(condition):
    """Poll until `condition()` is true, and fail after 20 seconds."""
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def write_certificate(path, subject_name="IP:127.0.0.1"):
    """Write a self-signed certificate, and its key beside it."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subject = ["-subj", f"/CN={path.stem}", "-addext", f"subjectAltName={subject_name}"]
    outputs = ["-keyout", path.with_suffix(".key"), "-out", path]
    command = ["openssl", "req", "-x509", *key, *subject, *outputs]
    subprocess.run(command, check=True, capture_output=True)
    return path


class LoopbackServer(socketserver.ThreadingTCPServer):
    """Serves on a thread until the block ends, over TLS if it has a `certificate`."""

    daemon_threads = True

    def __init__(self, handler, certificate=None):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Camera(LoopbackServer):
    """Streams numbered frames.

    Args:
        protocol: "http" (Motion JPEG), "rtsp" or "mpegts".
        frame_rate: frames per second.
        select_fault: maps a serial number to None, "garbage", "truncate", "stall" or "disconnect".
        certificate: a path from `write_certificate`, to serve over TLS.
    """

    def __init__(
        self, protocol, frame_rate=100, select_fault=lambda serial: None, certificate=None
    ):
        self.frame_rate, self.select_fault, self.serial, self.connection_count = (
            frame_rate,
            select_fault,
            0,
            0,
        )
        super().__init__(
            {"http": MjpegHandler, "rtsp": RtspHandler, "mpegts": MpegTsHandler}[protocol],
            certificate,
        )
        scheme = ("rtsp" if protocol == "rtsp" else "http") + "s" * bool(certificate)
        self.url = f"{scheme}://admin:{PASSWORD}@{self.address}/live"


class FileServer(LoopbackServer):
    """Serves the working directory. /redirect/URL redirects to URL.

    Args:
        framing: "range" or "length" to give a Content-Length, with or without Range support;
            "chunked" or "close" to give none.
        seconds: the time over which each body is sent.
        sent_fraction: the part of each body after which the connection closes.
    """

    def __init__(self, framing="length", certificate=None, seconds=0, sent_fraction=1):
        self.framing, self.seconds, self.sent_fraction = framing, seconds, sent_fraction
        self.request_count = 0
        super().__init__(FileHandler, certificate)
        self.url = f"http{'s' * bool(certificate)}://{self.address}"


class FileHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    CHUNK_COUNT = 40

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            self.handle_one_request()

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        server = self.server
        server.request_count += 1
        if self.path.startswith("/redirect/"):
            return self.send_headers(302, {"Location": self.path.removeprefix("/redirect/")})
        content, status, headers = Path(self.path[1:]).read_bytes(), 200, {}
        if server.framing == "range":
            first, last = re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
            start, end = int(first), int(last or len(content) - 1) + 1
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
            content, status = content[start:end], 206
        if is_chunked := server.framing == "chunked":
            headers["Transfer-Encoding"] = "chunked"
        elif server.framing != "close":
            headers["Content-Length"] = len(content)
        self.send_headers(status, headers)
        chunks = np.array_split(np.frombuffer(content, np.uint8), self.CHUNK_COUNT)
        for chunk in chunks[: round(server.sent_fraction * self.CHUNK_COUNT)]:
            if data := chunk.tobytes():
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if is_chunked else data)
            time.sleep(server.seconds / self.CHUNK_COUNT)
        if is_chunked and server.sent_fraction == 1:
            self.wfile.write(b"0\r\n\r\n")


class CameraHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def read_request(self):
        lines = iter(lambda: self.rfile.readline().strip(), b"")
        return b"\n".join(lines)

    def handle(self):
        with suppress(OSError):
            self.serve_client()

    def send_frames(self, encode_frame):
        camera, due_time = self.server, time.monotonic()
        camera.connection_count += 1
        while True:
            serial = camera.serial = camera.serial + 1
            if (fault_name := camera.select_fault(serial)) == "disconnect":
                return
            if fault_name == "stall":
                self.rfile.read()  # Blocks until the client disconnects.
                return
            content = encode_frame(serial, fault_name)
            due_time = max(due_time + 1 / camera.frame_rate, time.monotonic())
            time.sleep(max(0, due_time - time.monotonic()))
            self.wfile.write(content)


class MjpegHandler(CameraHandler):
    def serve_client(self):
        if AUTHORIZATION not in self.read_request():
            self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="camera"\r\n\r\n')
            return
        content_type = b"multipart/x-mixed-replace;boundary=frame"
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: " + content_type + b"\r\n\r\n")
        self.send_frames(self.encode_frame)

    def encode_frame(self, serial, fault_name):
        jpeg = cv2.imencode(".jpg", make_serial_image(serial))[1].tobytes()
        jpeg = {"garbage": b"junk" * 99, "truncate": jpeg[:-200]}.get(fault_name, jpeg)
        header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
        return header + jpeg + b"\r\n"


class MpegTsHandler(CameraHandler):
    """An endless response with no Content-Length."""

    def serve_client(self):
        self.read_request()
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: video/mp2t\r\n\r\n")
        self.chunks = []
        output, options = SimpleNamespace(write=self.chunks.append), {"flush_packets": "1"}
        with av.open(output, "w", "mpegts", options) as self.container:
            stream = self.container.add_stream("mpeg2video", self.server.frame_rate)
            stream.codec_context.height, stream.codec_context.width, _ = make_serial_image(0).shape
            self.send_frames(self.encode_frame)

    def encode_frame(self, serial, _):
        video_frame = av.VideoFrame.from_ndarray(make_serial_image(serial), "bgr24")
        self.container.mux(self.container.streams[0].encode(video_frame))
        content, self.chunks[:] = b"".join(self.chunks), []
        return content


class RtspHandler(CameraHandler):
    """H.264 in RTP, interleaved on the one TCP connection."""

    DESCRIPTION = (
        "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
        "a=rtpmap:96 H264/90000\r\na=control:video\r\n"
    )

    def serve_client(self):
        while request := self.read_request():
            status, response_tail = "200 OK", "Session: 1\r\n\r\n"
            if AUTHORIZATION not in request:
                status, response_tail = (
                    "401 Unauthorized",
                    'WWW-Authenticate: Basic realm="camera"\r\n\r\n',
                )
            elif request.startswith(b"DESCRIBE"):
                response_tail = f"Content-Length: {len(self.DESCRIPTION)}\r\n\r\n{self.DESCRIPTION}"
            elif request.startswith(b"SETUP"):
                response_tail = "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n" + response_tail
            sequence_number = int(re.search(rb"CSeq: (\d+)", request)[1])
            self.wfile.write(
                f"RTSP/1.0 {status}\r\nCSeq: {sequence_number}\r\n{response_tail}".encode()
            )
            if request.startswith(b"PLAY") and status == "200 OK":
                self.codec, self.sequence = av.CodecContext.create("libx264", "w"), 0
                self.codec.height, self.codec.width, _ = make_serial_image(0).shape
                self.codec.pix_fmt, self.codec.time_base = (
                    "yuv420p",
                    Fraction(1, self.server.frame_rate),
                )
                self.codec.options = {"preset": "ultrafast", "tune": "zerolatency", "g": "1"}
                return self.send_frames(self.encode_frame)

    def encode_frame(self, serial, fault_name):
        (packet,) = self.codec.encode(
            av.VideoFrame.from_ndarray(make_serial_image(serial), "bgr24")
        )
        units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
        if fault_name in ("garbage", "truncate"):
            units[-1] = units[-1][:20]
        content = b""
        for unit in units:
            self.sequence += 1
            payload_type, ticks = (
                96 | 128 * (unit is units[-1]),
                serial * 90000 // self.server.frame_rate,
            )
            rtp = struct.pack(">BBHII", 128, payload_type, self.sequence % 2**16, ticks, 1) + unit
            content += struct.pack(">cBH", b"$", 0, len(rtp)) + rtp
        return content
