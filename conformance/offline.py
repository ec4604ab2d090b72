"""Keep the engines off the network, apart from loopback."""

import ipaddress
import sys

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "SGLANG_USE_CPU_ENGINE": "1",
    "OMP_NUM_THREADS": "1",
}
"""The environment variables that make an engine run offline, on one CPU thread."""


def stay_on_loopback() -> None:
    """Make this process raise PermissionError when Python code looks up or contacts another host."""

    def audit(event, arguments):
        if event in ("socket.connect", "socket.sendto"):
            address = arguments[1]
        elif event == "socket.getaddrinfo":
            address = arguments
        else:
            return
        if isinstance(address, tuple) and address[0] not in (None, "localhost") and not _is_loopback(address[0]):
            raise PermissionError(f"A conformance run may only use loopback, but it tried to reach {address[0]}.")

    sys.addaudithook(audit)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
