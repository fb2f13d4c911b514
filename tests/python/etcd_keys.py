"""Writing and reading the keys of a test's etcd, past the daemons."""

import base64
import contextlib
import http.client
import json


def _ask(etcd, verb, **fields):
    body = json.dumps({name: base64.b64encode(value).decode() for name, value in fields.items()})
    with contextlib.closing(http.client.HTTPConnection(etcd.urls.removeprefix("http://"))) as link:
        link.request("POST", f"/v3/kv/{verb}", body)
        return json.load(link.getresponse())


def put_in_etcd(etcd, key, value):
    answer = _ask(etcd, "put", key=key.encode(), value=value)
    assert "header" in answer, answer


def get_from_etcd(etcd, key):
    """None if etcd has no such key, or cannot tell just now."""
    found = _ask(etcd, "range", key=key.encode()).get("kvs")
    return base64.b64decode(found[0]["value"]) if found else None
