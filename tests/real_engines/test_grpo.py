import re
import subprocess
import sys

import pytest

from tests.real_engines.ranks import ROOT


@pytest.mark.timeout(1200)
def test_the_grpo_examples_reward_rises_with_each_new_version():
    command = [sys.executable, ROOT / "examples/grpo.py", "--steps=4"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    steps = re.findall(r"on version (\d+) +reward ([\d.]+)", output)
    assert [int(version) for version, _ in steps] == [0, 1, 2, 3]
    assert float(steps[-1][1]) > float(steps[0][1]) + 0.2
