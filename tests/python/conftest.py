"""Fixtures that run the command line, and the devices that the Python API is tested on."""

import os
import subprocess
from pathlib import Path
from typing import Any

import pytest


class Cli:
    """The binary that SLUICE_CLI names, or the one in build/."""

    def __init__(self) -> None:
        default = Path(__file__).parents[2] / "build" / "bin" / "sluice"
        self.path = Path(os.environ.get("SLUICE_CLI", default)).resolve()

    def run(self, *arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
        command = [str(self.path), *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=120, check=False, **options
        )

    def succeed(self, *arguments: object, **options: Any) -> str:
        """Returns stdout."""
        result = self.run(*arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def fail(self, *arguments: object, **options: Any) -> str:
        """Returns the one line on stderr."""
        result = self.run(*arguments, **options)
        assert (result.returncode, result.stdout) == (1, "")
        assert result.stderr.count("\n") == 1
        return result.stderr


@pytest.fixture
def cli() -> Cli:
    return Cli()


@pytest.fixture
def cuda():
    """Sluice's context on the first GPU."""
    sluice = pytest.importorskip("sluice")
    if sluice.device_count() == 0:
        pytest.skip("this test needs a GPU")
    return sluice.Context.cuda(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each device, by PyTorch's name for it."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def stream(device):
    """A stream whose work is in order with PyTorch's on that device."""
    sluice, torch = pytest.importorskip("sluice"), pytest.importorskip("torch")
    if device == "cpu":
        return sluice.Context.host().create_stream()
    return sluice.Stream.wrap(torch.cuda.current_stream())
