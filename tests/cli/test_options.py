from pathlib import Path

import pytest

from kuberefit.cli.options import FILE_VARIABLE, VARIABLE, file_in_effect
from kuberefit.rendezvous.identity import write_privately


@pytest.mark.parametrize(
    ("address", "file", "used"),
    [("flag", "variable", None), ("variable", "variable", "variable"), ("flag", "flag", "flag")],
)
def test_an_address_by_flag_goes_before_a_file_by_variable(monkeypatch, address, file, used):
    for name in (VARIABLE, FILE_VARIABLE):
        monkeypatch.setenv(name, "variable")
    assert file_in_effect(address, Path(file)) == (used and Path(used))


def test_an_address_that_cannot_be_written_leaves_no_token_behind(tmp_path):
    (folder := tmp_path / "job.address").mkdir()
    with pytest.raises(IsADirectoryError):
        write_privately(folder, b"token")
    assert list(tmp_path.iterdir()) == [folder]
