"""What the tests' scripts have at hand, inside a sandbox. A time-out is never taken for a denial."""

import socket
import ssl
import struct

socket.setdefaulttimeout(60)


def connect(host, port=80):
    return socket.create_connection((host, port))


def refused(host, port=80):
    try:
        connect(host, port).close()
    except ConnectionRefusedError:
        return True
    return False


def rest(connection):
    """All that comes until the end or a reset."""
    heard = b""
    try:
        while part := connection.recv(1 << 16):
            heard += part
    except ConnectionResetError:
        pass
    return heard


def exchange(host, *parts, port=80):
    connection = connect(host, port)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        for part in parts:
            connection.sendall(part)
        connection.shutdown(socket.SHUT_WR)
    except OSError:
        pass
    return rest(connection)


def request(host, path="/"):
    return f"GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()


def shakes_hands(host, name):
    try:
        ssl.create_default_context().wrap_socket(connect(host, 443), server_hostname=name).close()
    except (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
        return False
    return True


def echo(host, port=7, payload=b"ping"):
    family, _, _, _, address = socket.getaddrinfo(host, port)[0]
    flow = socket.socket(family, socket.SOCK_DGRAM)
    flow.connect(address)
    flow.send(payload)
    try:
        return flow.recv(65535)
    except ConnectionRefusedError:
        return None


def ask(labels, kind=1, tcp=False, server="203.0.113.20"):
    """The code and the whole of the answer."""
    name = b"".join(bytes([len(it)]) + it for it in labels)
    query = struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + name + struct.pack("!BHH", 0, kind, 1)
    answer = exchange(server, struct.pack("!H", len(query)) + query, port=53)[2:] if tcp else echo(server, 53, query)
    return answer[3] & 15, answer
