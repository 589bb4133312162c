"""vLLM's environment has NCCL's header, which torch's build for a CPU lacks."""

import ctypes
import re
from pathlib import Path

from kuberefit.net.transports.sendrecv import nccl
from tests.real_engines.ranks import python
from tests.support.headers import assert_in_c, assert_symbols


def test_what_we_assume_of_nccl_is_in_nccls_header():
    (packages,) = Path(python("vllm")).parents[1].glob("lib/*/site-packages/nvidia")
    header, flags = packages / "nccl/include/nccl.h", [f"-I{p}" for p in packages.glob("*/include")]
    values = {
        "ncclInProgress": nccl._IN_PROGRESS,
        "ncclUint8": nccl._UINT8,
        "NCCL_CONFIG_UNDEF_INT": nccl._UNSET,
        "sizeof(ncclUniqueId)": ctypes.sizeof(nccl._Id),
        "offsetof(ncclConfig_t, splitShare)": ctypes.sizeof(nccl._Config),
    }
    for name, _ in nccl._Config._fields_:
        values[f"offsetof(ncclConfig_t, {name})"] = getattr(nccl._Config, name).offset
    assert_in_c(header, values, "-include", "limits.h", *flags)
    calls = re.findall(r'(?:\)\.|")(nccl[A-Z]\w+)', Path(nccl.__file__).read_text())
    assert_symbols(header, set(calls), *flags)
    assert f"{nccl._MAGIC:#x}" in header.read_text().lower()
