"""Video over HTTP, TLS and pipes, from servers on loopback."""

import hashlib
import itertools
import os
import re
import subprocess
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import av
import numpy as np
import pytest

from edgeseg import EdgesegError, run
from edgeseg.runtime.streaming.sources import open_source
from edgeseg.runtime.streaming.sources.base import SourceOptions
from edgeseg.runtime.streaming.sources.network import http_file, http_video
from edgeseg.runtime.streaming.sources.network.tls import TlsConfig
from tests.support.cameras import (
    PASSWORD,
    Camera,
    FileHandler,
    FileServer,
    LoopbackServer,
    make_serial_image,
    read_serial,
    write_certificate,
)

FRAME_COUNT = 40
SERIALS = list(range(FRAME_COUNT))
MUXER_OPTIONS = {
    "index-last.mp4": {},
    "index-first.mp4": {"movflags": "+faststart"},
    "fragmented.mp4": {"movflags": "+empty_moov", "frag_duration": "200000"},
    "drive.ts": {},
    "drive.mkv": {},
}


@pytest.fixture(autouse=True)
def shorten_rate_window(monkeypatch):
    monkeypatch.setattr(http_video, "RATE_WINDOW_SECONDS", 0.3)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    names = {"trusted": "IP:127.0.0.1", "other": "IP:127.0.0.1", "misnamed": "DNS:camera.invalid"}
    return {key: write_certificate(directory / f"{key}.pem", name) for key, name in names.items()}


def write_serial_video(name):
    with av.open(name, "w", container_options=MUXER_OPTIONS.get(name, {})) as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast", "g": "1", "qp": "1"})
        stream.codec_context.height, stream.codec_context.width, _ = make_serial_image(0).shape
        for serial in SERIALS:
            video_frame = av.VideoFrame.from_ndarray(make_serial_image(serial), "bgr24")
            video_frame.pts = serial
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode())
    return name


def write_playlist(*lines):
    header = ["#EXTM3U", "#EXT-X-VERSION:4", "#EXT-X-TARGETDURATION:2"]
    entries = [line if line.startswith("#") else f"#EXTINF:0.8,\n{line}" for line in lines]
    Path("list.m3u8").write_text("\n".join([*header, *entries, "#EXT-X-ENDLIST\n"]))


def read_serials(source, count=None, **options):
    with closing(open_source(source, SourceOptions(**options))) as reader:
        return [read_serial(frame.image) for frame in itertools.islice(reader, count)]


@pytest.mark.parametrize("framing", ["range", "length", "chunked", "close"])
@pytest.mark.parametrize("name", MUXER_OPTIONS)
def test_http_recording_yields_every_frame(name, framing):
    with FileServer(framing) as server:
        with closing(open_source(f"{server.url}/{write_serial_video(name)}")) as source:
            assert not source.is_live
            assert [read_serial(frame.image) for frame in source] == SERIALS
        assert framing == "range" or server.request_count == 1


@pytest.mark.parametrize(("short_seek_bytes", "max_request_count"), [(10**6, 1), (999, 31)])
def test_http_file_seeks_like_a_local_file(monkeypatch, short_seek_bytes, max_request_count):
    monkeypatch.setattr(http_file, "SHORT_SEEK_BYTES", short_seek_bytes)
    rng = np.random.default_rng(0)
    Path("a.bin").write_bytes(content := rng.bytes(20_000))
    with (
        FileServer("range") as server,
        closing(http_file.HttpFile(f"{server.url}/a.bin", TlsConfig(None, False))) as file,
    ):
        for offset in rng.integers(21_000, size=30).tolist():
            file.seek(offset)
            actual = file.read(500)
            assert actual == content[offset : offset + max(1, len(actual))]
        assert server.request_count <= max_request_count


@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_truncated_http_response_yields_its_frames_and_raises(framing):
    with FileServer(framing, sent_fraction=0.5) as server:
        url, serials = f"{server.url}/{write_serial_video('drive.ts')}", []
        with closing(open_source(url)) as source, pytest.raises(EdgesegError, match="cut short"):
            serials.extend(read_serial(frame.image) for frame in source)
    assert serials[:15] == SERIALS[:15]


@pytest.mark.slow
def test_recording_that_arrives_in_real_time_ends_without_repeating(caplog):
    with FileServer("close", seconds=FRAME_COUNT / 25 * 1.2) as server:
        serials = read_serials(f"{server.url}/{write_serial_video('drive.ts')}")
    assert serials == sorted(set(serials))
    assert serials[-1] == SERIALS[-1]
    assert "Reconnecting" not in caplog.text


@pytest.mark.slow
def test_endless_mpegts_is_live_and_reconnects(caplog):
    faults = {}
    with Camera("mpegts", 50, faults.get) as camera, closing(open_source(camera.url)) as source:
        assert source.is_live
        faults[last_serial := camera.serial + 20] = "disconnect"
        assert any(read_serial(frame.image) > last_serial for frame in source)
    assert "closed the connection. Reconnecting" in caplog.text


@pytest.mark.parametrize("name", MUXER_OPTIONS)
def test_fifo_yields_every_frame(name):
    content = Path(write_serial_video(name)).read_bytes()
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[content], daemon=True).start()
    assert read_serials("pipe") == SERIALS


@contextmanager
def open_stalled_pipe():
    """Send a whole video, and keep the pipe open. Fail if the block waits for it to close."""
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor), os.fdopen(write_descriptor, "wb", 0) as pipe:
        pipe.write(Path(write_serial_video("index-first.mp4")).read_bytes())
        timer = threading.Timer(10, pipe.close)
        timer.start()
        try:
            yield f"/dev/fd/{read_descriptor}"
        finally:
            timer.cancel()
        assert not pipe.closed


@pytest.mark.slow
def test_frame_limit_does_not_wait_for_stalled_pipe(segment):
    with open_stalled_pipe() as path:
        assert run(segment, path, masks="masks", frames=FRAME_COUNT).frames == FRAME_COUNT


@pytest.mark.slow
def test_keyboard_interrupt_does_not_wait_for_stalled_pipe(segment):
    def interrupt(task, frame_count, total):
        if frame_count == FRAME_COUNT:
            raise KeyboardInterrupt

    with open_stalled_pipe() as path, pytest.raises(KeyboardInterrupt):
        run(segment, path, masks="masks", progress=interrupt)
    assert len(list(Path("masks").iterdir())) == FRAME_COUNT


@pytest.mark.slow
def test_empty_pipe_is_rejected(cli_run):
    read_descriptor, write_descriptor = os.pipe()
    os.close(write_descriptor)
    with os.fdopen(read_descriptor):
        assert "cannot be opened" in cli_run(f"/dev/fd/{read_descriptor}").error


class DigestHandler(FileHandler):
    def do_GET(self):
        fields = dict(re.findall(r'(\w+)="([^"]*)"', self.headers.get("Authorization", "")))
        first, second = f"admin:camera:{PASSWORD}@[/", f"GET:{self.path}"
        digests = [hashlib.md5(text.encode()).hexdigest() for text in (first, second)]
        if fields.get("response") == hashlib.md5(":abc:".join(digests).encode()).hexdigest():
            return super().do_GET()
        self.server.unauthorized_count += 1
        self.send_headers(401, {"WWW-Authenticate": 'Digest realm="camera", nonce="abc"'})


def test_digest_authentication_tries_a_password_once():
    with FileServer() as server:
        server.RequestHandlerClass, server.unauthorized_count = DigestHandler, 0
        location = f"{server.address}/{write_serial_video('drive.ts')}"
        with pytest.raises(EdgesegError, match="401"):
            open_source(f"http://admin:wrong@{location}")
        assert server.unauthorized_count == 2
        assert read_serials(f"http://admin:{PASSWORD}@[%2F@{location}") == SERIALS


@pytest.mark.parametrize("protocol", ["http", "rtsp"])
def test_camera_certificate_is_verified_by_default(protocol, certificates, monkeypatch):
    trusted, other, misnamed = certificates.values()
    with Camera(protocol, certificate=trusted) as camera:
        for options in ({}, {"ca_file": other}):
            with pytest.raises(EdgesegError, match=r"ca_file.*insecure=True") as error:
                read_serials(camera.url, 1, **options)
            assert PASSWORD not in str(error.value)
        assert camera.connection_count == 0
        assert read_serials(camera.url, 1, ca_file=trusted)
        assert read_serials(camera.url, 1, insecure=True)
        monkeypatch.setenv("SSL_CERT_FILE", str(trusted))  # It replaces the system's store.
        assert read_serials(camera.url, 1)
    with (
        Camera(protocol, certificate=misnamed) as camera,
        pytest.raises(EdgesegError, match="mismatch"),
    ):
        read_serials(camera.url, 1, ca_file=misnamed)


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
@pytest.mark.parametrize("ca_file", ["", "gone.pem", "empty.pem"])
def test_invalid_ca_file_is_rejected(scheme, ca_file):
    Path("empty.pem").touch()
    with LoopbackServer(FileHandler) as server, pytest.raises(EdgesegError, match="PEM"):
        read_serials(f"{scheme}://{server.address}/", ca_file=ca_file)


@pytest.mark.parametrize("path", ["list.m3u8", "redirect/{}/drive.ts"])
def test_redirect_and_hls_segment_certificates_are_verified(path, certificates):
    trusted, other, _ = certificates.values()
    with FileServer(certificate=trusted) as first, FileServer(certificate=other) as second:
        write_playlist(f"{second.url}/{write_serial_video('drive.ts')}")
        url = f"{first.url}/{path.format(second.url)}"
        with pytest.raises(EdgesegError, match=f"certificate of {second.url}"):
            read_serials(url, ca_file=trusted)
        assert second.request_count == 0
        Path("both.pem").write_text(trusted.read_text() + other.read_text())
        assert read_serials(url, ca_file="both.pem") == SERIALS
        assert read_serials(url, insecure=True) == SERIALS


def test_redirected_hls_playlist_reads_byte_ranges():
    size, first_size = Path(write_serial_video("drive.ts")).stat().st_size, 50 * 188
    first, second = f"#EXT-X-BYTERANGE:{first_size}@0", f"#EXT-X-BYTERANGE:{size - first_size}"
    write_playlist(first, "drive.ts", second, "drive.ts")
    with FileServer("range") as server:
        assert read_serials(f"{server.url}/redirect/{server.url}/list.m3u8") == SERIALS


def test_encrypted_hls_segment_is_decrypted_and_verified(certificates):
    trusted, other, _ = certificates.values()
    Path("key.bin").write_bytes(key := bytes(range(16)))
    cipher = ["openssl", "aes-128-cbc", "-K", key.hex(), "-iv", key.hex()]
    subprocess.run([*cipher, "-in", write_serial_video("drive.ts"), "-out", "a.ts"], check=True)
    with FileServer(certificate=trusted) as first, FileServer(certificate=other) as second:
        key_line = f'#EXT-X-KEY:METHOD=AES-128,URI="key.bin",IV=0x{key.hex()}'
        write_playlist(key_line, "a.ts")
        assert read_serials(f"{first.url}/list.m3u8", ca_file=trusted) == SERIALS
        write_playlist(key_line, f"{second.url}/a.ts")
        with pytest.raises(EdgesegError, match="ca_file"):
            read_serials(f"{first.url}/list.m3u8", ca_file=trusted)
        assert second.request_count == 0


def test_remote_playlist_cannot_name_a_local_file():
    write_playlist(Path(write_serial_video("drive.ts")).absolute().as_uri())
    with FileServer() as server, pytest.raises(EdgesegError, match=r"(?i)cannot.* open"):
        read_serials(f"{server.url}/list.m3u8")


def test_source_is_read_from_an_environment_variable(monkeypatch):
    monkeypatch.setenv("CAMERA", write_serial_video("drive.ts"))
    assert read_serials("env:CAMERA") == SERIALS
    monkeypatch.setenv("CAMERA", "")
    with pytest.raises(EdgesegError, match="variable CAMERA is empty"):
        open_source("env:CAMERA")
