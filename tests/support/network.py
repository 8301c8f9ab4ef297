import socket


def loopback_only():
    """Ray looks for its own address by reaching out, so it starts only where there is nowhere to reach."""
    with open("/proc/net/route") as routes:  # noqa: PTH123
        unrouted = len(routes.readlines()) <= 1
    return unrouted and not any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex())
