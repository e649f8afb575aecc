"""Deinterlacing, with one output frame for each input frame."""

from collections import deque
from contextlib import suppress
from fractions import Fraction

import av
import av.filter

TimedFrame = tuple[av.VideoFrame, Fraction]  # a decoded frame, and its time in seconds


class Deinterlacer:
    """Filters the frames that are flagged as interlaced, which delays the stream by one frame."""

    def __init__(self) -> None:
        self._graph: av.filter.Graph | None = None
        self._buffer_options: dict[str, str] = {}
        self._times: deque[Fraction] = deque()

    def push_frame(self, video_frame: av.VideoFrame, time: Fraction) -> list[TimedFrame]:
        """Add a frame, and return the frames that are ready, in order.

        Args:
            video_frame: a decoded frame in any pixel format.
            time: its timestamp in seconds, which is returned with it.
        """
        if self._graph is None and not video_frame.interlaced_frame:
            return [(video_frame, time)]
        buffer_options = {
            "video_size": f"{video_frame.width}x{video_frame.height}",
            "pix_fmt": video_frame.format.name,
            "colorspace": str(int(video_frame.colorspace)),
            "range": str(int(video_frame.color_range)),
        }
        ready_frames = self.flush_frames() if buffer_options != self._buffer_options else []
        if self._graph is None:
            self._graph, self._buffer_options = _build_graph(buffer_options), buffer_options
        self._graph.vpush(video_frame)
        self._times.append(time)
        return ready_frames + self._pull_frames(self._graph)

    def flush_frames(self) -> list[TimedFrame]:
        """Return the frame that the filter still holds, if any."""
        graph, self._graph = self._graph, None
        if graph is None:
            return []
        graph.vpush(None)
        return self._pull_frames(graph)

    def _pull_frames(self, graph: av.filter.Graph) -> list[TimedFrame]:
        ready_frames = []
        with suppress(BlockingIOError, EOFError):
            while True:
                ready_frames.append((graph.vpull(), self._times.popleft()))
        return ready_frames


def _build_graph(buffer_options: dict[str, str]) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", time_base="1/1", **buffer_options),
        # Either field gives a complete frame, and the field order is often mislabelled.
        graph.add("bwdif", mode="send_frame", parity="tff", deint="interlaced", threads="1"),
        graph.add("buffersink"),
    ).configure()
    return graph
