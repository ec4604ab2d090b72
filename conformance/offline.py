"""Keep the engines offline and on loopback."""

import ipaddress
import sys

OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("HOST_IP", "VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    **{"GLOO_SOCKET_IFNAME": "lo", "VLLM_TARGET_DEVICE": "cpu", "SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1"},
}


def stay_on_loopback() -> None:
    def audit(event, arguments):
        address = (
            arguments[1]
            if event in ("socket.connect", "socket.sendto")
            else arguments
            if event == "socket.getaddrinfo"
            else None
        )
        if isinstance(address, tuple) and address[0] not in (None, "localhost") and not _is_loopback(address[0]):
            raise PermissionError(f"the conformance run stays on loopback, and does not reach {address[0]}")

    sys.addaudithook(audit)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
