"""Installed as `sitecustomize`, this logs each Python process and blocks its traffic to other hosts."""

import sys
from pathlib import Path

LOCAL_HOSTS = (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


def write_log(line):
    with Path(__file__).with_name("network.log").open("a") as log:
        log.write(f"{line}\n")


def block_other_hosts(event, arguments):
    """An audit hook, so it runs before the system call."""
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in LOCAL_HOSTS:
        write_log(f"blocked {event} to {host} in {sys.argv[0]}")
        raise ConnectionRefusedError(f"the mock network has no host {host}")


if __name__ == "sitecustomize":
    write_log(f"started {[argument for argument in sys.orig_argv if argument.endswith('.py')]}")
    sys.addaudithook(block_other_hosts)
