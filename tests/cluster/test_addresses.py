"""What is given as a cluster, and is none."""

import pytest

import tnd
from tests.support.web import web_server
from tnd.cluster import connect
from tnd.options.cluster import ClusterOptions


@pytest.mark.parametrize(
    "cluster",
    [
        *(f"{protocol}://127.0.0.1:PORT" for protocol in ("tcp", "tls", "http", "ws", "inproc", "nothing")),
        "tcp://127.0.0.1:99999",
        "tcp://127.0.0.1:port",
        "tcp://[127.0.0.1:PORT",
        "~nobody-at-all/slurm.yaml",
        pytest.param("a" * 300, id="long"),
        "a\0b",
        ".",
    ],
)
def test_the_error_is_tnds_own(tmp_path, monkeypatch, cluster):
    monkeypatch.setattr(connect, "CONNECT_SECONDS", 0.3)
    with web_server(tmp_path) as web:  # as a scheduler's dashboard is
        options = ClusterOptions(cluster=cluster.replace("PORT", str(web.server_port)))
        with pytest.raises((tnd.InputError, tnd.ClusterError)), connect.connect(options):
            pass
