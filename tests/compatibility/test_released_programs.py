"""A program that was written for a release keeps working in later ones."""

import subprocess
import sys
from pathlib import Path


def test_a_program_written_for_0_1_0_still_moves_weights(tmp_path):
    program = Path(__file__).with_name("program_0_1_0.py")
    result = subprocess.run([sys.executable, program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("All of 0.1.0 works.\n")
