"""The publish pass makes block FP8 of a shard in any form, and then sends its scales."""

import pytest

from kuberefit.tiles.accelerators import CPU
from kuberefit.trainer.snapshots import Keep
from tests.trainers.fp8_pieces import CUTS, FORMS, check_versions


@pytest.mark.parametrize("keep", [Keep.HOST, Keep.LENT])
@pytest.mark.parametrize("cuts", CUTS)
@pytest.mark.parametrize("form", FORMS)
def test_a_snapshot_has_the_codes_and_scales_of_torch(form, cuts, keep):
    *_, patch_bytes = check_versions(form, cuts, keep, CPU)
    assert (patch_bytes > 0) == (keep is Keep.HOST)
