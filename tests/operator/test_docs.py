import re

import yaml

from kuberefit import errors
from kuberefit_operator.conditions import Reason
from tests.operator import reference
from tests.operator.platform import CHART
from tests.support.programs import ROOT


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "Run python -m tests.operator.reference"


def test_every_reason_and_every_error_has_a_troubleshooting_entry_and_no_entry_is_stale():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    entries = re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)
    classes = [name for name, value in vars(errors).items() if isinstance(value, type)]
    assert sorted(entries) == sorted({*Reason.__members__, *classes})


def test_every_chart_value_is_documented():
    page = (ROOT / "docs/operations.md").read_text()
    for name, value in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        nested = value if isinstance(value, dict) else {}
        for each in [f"{name}.{key}" for key in nested] or [name]:
            assert f"`{each}`" in page
