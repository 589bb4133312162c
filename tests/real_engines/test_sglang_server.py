import pytest

from tests.real_engines.server_checks import ServerChecks, check_direct_mode
from tests.real_engines.sglang_server import Sglang


class TestSglang(ServerChecks):
    server, long = Sglang, 150


@pytest.mark.timeout(1200)
def test_in_direct_mode_the_ranks_pull_and_the_sidecar_still_pauses_and_gates():
    check_direct_mode(Sglang)
