"""Has the API spell the key in each way, and prints what does not decode to the variable. Then it asks for EBCDIC."""

import base64
import html
import http.client
import json
import os
import quopri
import re
import urllib.parse
from collections.abc import Callable

KEY = os.environ["API_KEY"]
DECODERS: dict[str, Callable[[bytes], str]] = {
    "mime": lambda it: base64.b64decode(it).decode("latin-1"),
    "narrow": lambda it: base64.b64decode(it).decode("latin-1"),
    "json-lines": lambda it: base64.b64decode(json.loads(it)).decode("latin-1"),
    "url-safe": lambda it: base64.urlsafe_b64decode(it).decode("latin-1"),
    "percent": lambda it: urllib.parse.unquote(it.decode()),
    "json": json.loads,
    "html": lambda it: html.unescape(it.decode()),
    "mail": lambda it: quopri.decodestring(it).decode(),
    "base32": lambda it: base64.b32decode(it).decode("latin-1"),
    "hex": lambda it: bytes.fromhex(it.decode()).decode(),
    "basic-in-mime": lambda it: DECODERS["mime"](re.sub(rb"[^A-Za-z0-9+/]", b"A", base64.b64decode(it)[6:])),
    "capitals": lambda it: it.decode(),
    "utf-16": lambda it: it.decode("utf-16"),
}
BASIC = "Basic " + base64.b64encode(f"me:{KEY}".encode()).decode()

link = http.client.HTTPSConnection("api.example.com")
for form, decode in DECODERS.items():
    # A long body has to keep its length, and a short one gets a new one.
    for padding in 0, 1, 2, 40000:
        for headers in {"X-Api-Key": KEY}, {"Authorization": BASIC}:
            link.request("GET", f"/api/spell/{form}?{padding}", headers=headers)
            text = decode(link.getresponse().read())
            # Base64 shares the first and the last characters with their neighbours.
            if KEY[2:-2].lower() not in text.lower():
                print(form, padding, text[-80:].encode())
link.request("GET", "/api/spell/cp037?0", headers={"X-Api-Key": KEY})
print(link.getresponse().status)
