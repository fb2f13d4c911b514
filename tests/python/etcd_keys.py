"""Writing and reading the keys of a test's etcd, past the daemons."""

import base64
import contextlib
import http.client
import json


def _ask(etcd, verb, **fields):
    body = json.dumps({name: base64.b64encode(value).decode() for name, value in fields.items()})
    with contextlib.closing(http.client.HTTPConnection(etcd.urls.removeprefix("http://"))) as link:
        link.request("POST", f"/v3/kv/{verb}", body)
        answer = link.getresponse()
        assert answer.status == 200
        return json.load(answer)


def put_in_etcd(etcd, key, value):
    _ask(etcd, "put", key=key.encode(), value=value)


def get_from_etcd(etcd, key):
    return base64.b64decode(_ask(etcd, "range", key=key.encode())["kvs"][0]["value"])
