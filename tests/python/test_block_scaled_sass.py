"""The kernels for sm_120 have its block-scaled mma.sync. They are compiled here, and not run."""

import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from api_support import sluice

PRECOMPILE = """
import sys, sluice
card = sluice.DeviceProperties(
    compute_capability=120,
    multiprocessors=170,
    shared_bytes_per_block=99 << 10,
    shared_bytes_per_multiprocessor=100 << 10,
)
weight = sluice.WeightSpec(
    format=sluice.parse_weight_format(sys.argv[1]),
    n=256,
    k=256,
    activation=getattr(sluice.DType, sys.argv[2]),
)
sluice.LinearPlan.precompile(card, weight=weight, max_rows=8)
bank = sluice.BankSpec(weight=weight, matrices=2)
sluice.IndexedPlan.precompile(card, bank=bank, max_groups=1, max_group_rows=1)
"""


@pytest.fixture
def nvdisasm():
    """The toolkit's, or that of the package nvidia-cuda-nvdisasm, which `make test` installs."""
    if found := shutil.which("nvdisasm"):
        return found
    files = metadata.files("nvidia-cuda-nvdisasm")
    return str(next(file for file in files if file.name == "nvdisasm").locate())


@pytest.mark.parametrize(
    ("format_", "activation", "instruction"),
    [
        ("nvfp4", "E2M1", "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"),
        ("mxfp8", "E4M3", "QMMA.SF.16832.F32.E4M3.E4M3.E8"),
    ],
)
def test_dense_and_grouped_kernels(
    nvdisasm, monkeypatch, tmp_path, format_, activation, instruction
):
    monkeypatch.setenv("SLUICE_DUMP_DIR", str(tmp_path))
    monkeypatch.setenv("SLUICE_NVDISASM", nvdisasm)
    monkeypatch.setenv("PYTHONPATH", sluice.__path__[0] + "/..", prepend=":")
    subprocess.run([sys.executable, "-c", PRECOMPILE, format_, activation], check=True)
    for kind in ("gemm", "grouped"):
        listings = list(tmp_path.glob(f"sluice_{kind}_*/*.sass"))
        assert listings
        assert all(instruction in listing.read_text() for listing in listings)
