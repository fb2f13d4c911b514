"""Reading the pages that a daemon serves at its --metrics port."""

import contextlib
import http.client


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200
        return response.read().decode()


def scrape(port):
    lines = [line for line in get(port, "/metrics").splitlines() if not line.startswith("#")]
    return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines)}
