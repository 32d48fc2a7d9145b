"""What the tests of the Python API share. Importing it skips them if a package is missing."""

import contextlib
import pickle
import re

import pytest

sluice = pytest.importorskip("sluice", reason="needs the sluice package: pip install .")
torch = pytest.importorskip("torch", reason="needs PyTorch")

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@contextlib.contextmanager
def refused(text, code=sluice.ErrorCode.InvalidArgument):
    with pytest.raises(sluice.Error, match=re.escape(text)) as caught:
        yield
    assert caught.value.code == code


def random(*shape, dtype=torch.bfloat16, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def fp4_values(codes):
    """Decodes bytes of two codes each, with PyTorch alone."""
    table = torch.tensor(E2M1 + [-value for value in E2M1], dtype=torch.float64)
    return table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]


def random_fp4(name, n, k, device="cpu"):
    """A matrix of PyTorch's tensors, and its values as PyTorch works them out."""
    generator = torch.Generator().manual_seed(n + k)
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, generator=generator)
    if name == "nvfp4":
        scales = (torch.rand(n, k // 16, generator=generator) + 0.25).to(torch.float8_e4m3fn)
    else:
        exponents = torch.randint(124, 130, (n, k // 32), dtype=torch.uint8, generator=generator)
        scales = exponents.view(torch.float8_e8m0fnu)
    global_scale = torch.tensor(0.375)
    matrix = sluice.MatrixView(
        format=sluice.parse_weight_format(name),
        codes=codes.to(device).view(torch.float4_e2m1fn_x2),
        scales=scales.to(device),
        global_scale=global_scale.to(device),
    )
    each_scale = scales.double().repeat_interleave(k // scales.shape[1], 1)
    return matrix, fp4_values(codes) * each_scale * global_scale


def version_one_pickle(name, **fields):
    """A spec as format version 1 stores it, by a release that knew only these fields."""
    kind = f"csluice\n{name}\n".encode()
    keywords = pickle.dumps(fields, protocol=2)[2:-1]
    return b"cfunctools\npartial\n(" + kind + b"tR(" + kind + b"(t" + keywords + b"Ntb(tR."
