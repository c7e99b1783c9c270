"""Both ends of a try. A time-out is never taken for a denial.

serve ADDRESS...           echoes TCP and UDP on ports 53, 80 and 81 of each address
try PROTOCOL/ADDRESS/PORT  prints TARGET=open or TARGET=closed for each. A fourth part is the source address
"""

import errno
import select
import socket
import sys

KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}


def make(protocol, address, port):
    family, kind, _, _, place = socket.getaddrinfo(address, port, type=KINDS[protocol])[0]
    return socket.socket(family, kind), place


def serve(addresses):
    ends = []
    for end, place in (make(it, address, port) for it in KINDS for address in addresses for port in (53, 80, 81)):
        end.bind(place)
        if end.type == socket.SOCK_STREAM:
            end.listen()
        ends.append(end)
    print("serving", flush=True)
    while True:
        for end in select.select(ends, [], [])[0]:
            if end.type == socket.SOCK_STREAM:
                with end.accept()[0] as connection:
                    connection.send(connection.recv(9))
            else:
                end.sendto(*end.recvfrom(9))


def reaches(protocol, address, port, source=None):
    end, place = make(protocol, address, port)
    end.settimeout(60)
    if source:
        end.bind((source, 0))
    try:
        end.connect(place)
        end.send(b"ping")
        return end.recv(9) == b"ping"
    except OSError as error:
        if error.errno in (errno.ECONNREFUSED, errno.EPERM):
            return False
        raise


if sys.argv[1] == "serve":
    serve(sys.argv[2:])
for target in sys.argv[2:]:
    print(f"{target}={'open' if reaches(*target.split('/')) else 'closed'}")
