import pytest

from kuberefit.engines.base import server_name, vllm_url


@pytest.mark.parametrize(
    ("command", "url"),
    [
        ("vllm serve m -tp 2", "http://127.0.0.1:8000"),
        ("vllm serve m --host 0.0.0.0 --port=8001", "http://127.0.0.1:8001"),
        ("vllm serve m --host ::", "http://[::1]:8000"),
        ("/lib/vllm/api_server.py --port 9 --config c.yaml", "http://127.0.0.1:9"),
        ("vllm serve m --config c.yaml", ""),
        ("vllm serve m --uds /run/s", ""),
        ("train.py --port 8000", ""),
    ],
)
def test_vllms_address_is_never_guessed(command, url):
    assert vllm_url(command.split()) == url


def test_a_servers_name_has_its_port_and_no_key():
    assert server_name("http://admin:secret@127.0.0.1:8001").endswith("-8001")
    assert "secret" not in server_name("http://admin:secret@engine")
