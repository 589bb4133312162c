"""A program that was written for a release keeps working in later ones."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_program_written_for_a_release_still_moves_weights(tmp_path, release):
    program = Path(__file__).with_name(f"program_{release.replace('.', '_')}.py")
    result = subprocess.run([sys.executable, program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith(f"All of {release} works.\n")
