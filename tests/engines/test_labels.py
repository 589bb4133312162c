import pytest

from kuberefit.engines import labels


@pytest.mark.parametrize("name", ["math", 'a;b="c"|', "π"])
def test_a_request_is_told_of_its_own_adapter_and_of_no_other(name):
    inside = labels.with_adapters("7;x=1", {name: 3, "code": 2})
    assert labels.for_request(inside, name) == f"7;x=1;{name}=3"
    assert labels.for_request(inside, None) == labels.for_request(inside, "disk") == "7;x=1"
    assert labels.with_adapters(inside, {}) == "7;x=1"
