"""A substitute for `gst-launch-1.0` that reads its arguments from stdin, as a JSON list.

Every user can read a process's arguments, so a pipeline with a password cannot be one of them.
This script needs only the standard library, and starts without importing edgeseg.
"""

import ctypes
import json
import os
import sys
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

STATE_NULL, STATE_PLAYING, STATE_CHANGE_FAILURE = 1, 4, 0
MESSAGE_EOS, MESSAGE_ERROR, MESSAGE_LATENCY = 1 << 0, 1 << 1, 1 << 19
PARSE_FATAL_ERRORS = 1
POLL_NANOSECONDS = 10**8  # Python handles SIGINT only between calls.


class GError(ctypes.Structure):
    _fields_ = (("domain", c_uint), ("code", c_int), ("message", c_char_p))


class GstMessage(ctypes.Structure):
    _fields_ = (
        # Its base, GstMiniObject.
        ("gtype", c_size_t),
        ("counters", c_int * 3),
        ("callbacks", c_void_p * 3),
        ("private_count", c_uint),
        ("private_pointer", c_void_p),
        ("type", c_int),
    )


def run_pipeline(arguments: list[str]) -> bytes | None:
    """Run until the end of the stream or SIGINT. Return GStreamer's message if it fails.

    Args:
        arguments: the pipeline's tokens, as `gst-launch-1.0` takes them.
    """
    gst = ctypes.CDLL("libgstreamer-1.0.so.0")
    gst.gst_parse_launchv_full.restype = gst.gst_element_get_bus.restype = c_void_p
    gst.gst_bus_timed_pop_filtered.restype = POINTER(GstMessage)
    gst.gst_init(None, None)
    error = POINTER(GError)()
    argv = (c_char_p * (len(arguments) + 1))(*map(os.fsencode, arguments))
    pipeline = c_void_p(gst.gst_parse_launchv_full(argv, None, PARSE_FATAL_ERRORS, byref(error)))
    if error:
        return error.contents.message
    bus, message_types = c_void_p(gst.gst_element_get_bus(pipeline)), MESSAGE_EOS | MESSAGE_ERROR
    try:
        is_started = gst.gst_element_set_state(pipeline, STATE_PLAYING) != STATE_CHANGE_FAILURE
        while True:
            message = gst.gst_bus_timed_pop_filtered(
                bus, c_uint64(POLL_NANOSECONDS), message_types | MESSAGE_LATENCY
            )
            if not message:
                if not is_started:
                    return b"the pipeline does not start"
            elif message.contents.type == MESSAGE_LATENCY:
                gst.gst_bin_recalculate_latency(pipeline)
                gst.gst_mini_object_unref(message)
            elif message.contents.type == MESSAGE_ERROR:
                gst.gst_message_parse_error(message, byref(error), None)
                return error.contents.message
            else:
                return None
    finally:
        gst.gst_element_set_state(pipeline, STATE_NULL)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        if error_message := run_pipeline(json.load(sys.stdin)):
            sys.exit(f"ERROR: {error_message.decode(errors='replace')}")
