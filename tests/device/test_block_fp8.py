"""Block FP8 of shards on a GPU, with each kind of snapshot."""

import pytest

from kuberefit.trainer.snapshots import Keep
from tests.trainers.fp8_pieces import CUTS, check_versions


@pytest.mark.parametrize("keep", Keep)
@pytest.mark.parametrize("form", ["strided", "float32", "transposed"])
def test_a_snapshot_has_the_codes_and_scales_of_torch(device, form, keep):
    *_, patch_bytes = check_versions(form, CUTS[0], keep, device)
    assert (patch_bytes > 0) == (keep is not Keep.LENT)
