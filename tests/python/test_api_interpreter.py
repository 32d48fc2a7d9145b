"""The module as a guest of the interpreter: its imports, its lock and its exit."""

import subprocess
import sys
import threading
from pathlib import Path

from api_support import random, random_fp4, sluice, torch


def run_python(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def lets_another_thread_run(call):
    """With no timed switches, another thread runs only if `call` gives up the lock."""
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        go.set()
        for _ in range(20):
            if not ran:
                call()
        return bool(ran)
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_it_needs_no_other_package():
    code = """
import sys, sluice
print([name for name in ("torch", "numpy") if name in sys.modules])
print([line for line in open("/proc/self/maps") if "libtorch" in line or "libcuda" in line])
"""
    assert run_python("-c", code) == "[]\n[]\n"


def test_it_is_typed():
    folder = Path(sluice.__file__).parent
    stub = (folder / "__init__.pyi").read_text()
    assert (folder / "py.typed").exists()
    # The generator quotes a C++ type that has no binding.
    assert "class LinearPlan:" in stub and "::" not in stub


def test_long_calls_release_the_lock():
    assert not lets_another_thread_run(lambda: sum(range(10_000)))
    compiler = sluice.Compiler(max_cache_bytes=0)
    assert lets_another_thread_run(lambda: compiler.compile("sm_80", text="__global__ void f() {}"))

    stream = sluice.Context.host().create_stream()
    weight = sluice.pack(stream, random_fp4("nvfp4", 512, 512)[0])
    plan = sluice.LinearPlan(stream, weight=weight.spec(), max_rows=32)
    x, y = (sluice.TensorView(random(32, 512)) for _ in range(2))
    assert lets_another_thread_run(lambda: plan.execute(stream, input=x, weight=weight, output=y))


def test_waits_release_the_lock(cuda):
    stream = sluice.Stream.wrap(torch.cuda.current_stream())
    for wait in (stream.synchronize, cuda.synchronize, lambda: stream.record().synchronize()):
        torch.cuda._sleep(200_000_000)
        assert lets_another_thread_run(wait)


def test_exit_is_clean_with_work_and_threads_left(device):
    code = f"""
import sys, threading, time, numpy, sluice
context = sluice.Context.{"host" if device == "cpu" else "cuda"}()
stream, capturing = context.create_stream(), context.create_stream()
view = stream.allocate(sluice.DType.F64, [1000])
owned = context.wrap_memory(view.data, view.dtype, view.shape, owner=[view])
graph = stream.capture(lambda: stream.fill(owned, 1))
graph.launch(stream)
unused_capsule = owned.__dlpack__(stream=-1)

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

def nap():
    while True:
        time.sleep(0.001)

def copy():
    own = context.create_stream()
    while True:
        own.copy_blocking(numpy.empty(1000), owned)

class Napper:
    __dlpack__ = __dlpack_device__ = __cuda_stream__ = staticmethod(nap)

sys.modules["slow_exit"] = SlowExit()
for work in (
    copy,
    copy,
    lambda: context.create_stream().submit([owned], nap),
    lambda: context.create_stream().capture(nap),
    lambda: sluice.TensorView(Napper()),
    lambda: sluice.Stream.wrap(Napper()),
):
    threading.Thread(target=work, daemon=True).start()
unfinished = capturing.begin_capture()
capturing.fill(owned, 2)
time.sleep(0.05)
print("done")
"""
    assert run_python("-c", code) == "done\n"


def test_the_example_runs():
    example = Path(__file__).parents[2] / "examples" / "pytorch_linear.py"
    assert "matches PyTorch" in run_python(example)
