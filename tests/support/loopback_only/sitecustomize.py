"""With this folder on its PYTHONPATH, a Python program can reach nothing but loopback."""

import sys


def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"REFUSED HOST {host!r}", file=sys.stderr)
        raise OSError("This test allows only loopback.")


sys.addaudithook(refuse_other_hosts)
