"""Sources that have a URL: RTSP, HTTP and HLS, with or without TLS."""
