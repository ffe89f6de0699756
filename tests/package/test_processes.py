"""Compiled code in someone else's process. Each test starts its own."""

import os
import platform
import shutil
from pathlib import Path

import pytest
import torch

import maskless
import maskless.numpy
import maskless.torch
from support import output_of, run_python, start_python

pytestmark = pytest.mark.heavy
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")

NUMPY = """
import numpy as np, maskless.numpy as ml
from maskless import _reference as reference
x = np.arange(1 << 20, dtype=np.float32)
right = reference.dropout(x, reference.keep_mask(x.shape, 0.3, 1), 0.3)
def check():
    assert (ml.dropout(x, 0.3, rng=1, out=np.full_like(x, -1)) == right).all()
"""
TORCH = """
import torch, maskless.torch
def check_torch():
    assert (maskless.torch.dropout(torch.from_numpy(x), 0.3, rng=1).numpy() == right).all()
"""


def test_imports_and_calls_leave_the_process_alone(tmp_path):
    code = """
import os, sys, random, time
from pathlib import Path
import maskless
assert not {"torch", "triton", "numba"} & set(sys.modules)
import numpy as np, maskless.numpy, maskless.compat
assert not {"torch", "triton"} & set(sys.modules)
import torch
torch.set_num_threads(1)
def state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return dict(os.environ), torch.get_num_threads(), generators
threads = lambda: set(os.listdir("/proc/self/task") if sys.platform == "linux" else ())
before, threads_before = state(), threads()
import maskless.numpy
import maskless.torch
assert not {"triton", "torch._dynamo"} & set(sys.modules)
kernels = lambda: len(list(Path(sys.argv[1]).rglob("*.nbc")))
assert kernels() == 0
maskless.torch.dropout(torch.ones(1 << 22), 0.3, rng=1)
deadline = time.monotonic() + 10
while threads() - threads_before and time.monotonic() < deadline:  # Linux still lists a joined thread for a moment
    time.sleep(0.01)
print(kernels(), state() == before, threads() == threads_before)
"""
    assert run_python(code, tmp_path, NUMBA_CACHE_DIR=tmp_path) == "1 True True"


@needs_fork
def test_workers_threads_and_exit(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""{NUMPY}{TORCH}
import atexit, multiprocessing
from concurrent.futures import ThreadPoolExecutor

class Masks:
    def __len__(self):
        return 2
    def __getitem__(self, index):
        check(), check_torch()
        return torch.stack([torch.from_numpy(ml.keep_mask(99, 0.3)), maskless.torch.keep_mask(99, 0.3)])

if __name__ == "__main__":
    torch.set_num_threads(2)
    check(), check_torch()
    for method in ("fork", "spawn"):
        first, second = torch.utils.data.DataLoader(Masks(), None, num_workers=2, multiprocessing_context=method)
        assert (first != second).any(1).all()
    child = multiprocessing.get_context("fork").Process(target=check_torch)  # it still asks for two threads
    child.start(), child.join(60)
    assert child.exitcode == 0
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [(check(), check_torch()) for _ in range(25)], range(4)))
    atexit.register(lambda: print(check()))
""")
    code = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, sys.argv[1]]))"
    assert run_python(code, script) == "None"


def test_fewer_threads_than_asked_for_and_resuming(tmp_path):
    torch.save(torch.get_rng_state(), tmp_path / "state")
    code = f"""{NUMPY}{TORCH}
import sys
torch.set_num_threads(4)
check(), check_torch()
torch.set_rng_state(torch.load(sys.argv[1]))
print(maskless.torch.Dropout(0.3)(torch.ones(99)).tolist())
"""
    expected = str(maskless.torch.Dropout(0.3)(torch.ones(99)).tolist())
    assert run_python(code, tmp_path / "state", OMP_DYNAMIC="true", OMP_THREAD_LIMIT=1) == expected


@pytest.fixture
def own_copy(tmp_path):
    shutil.copytree(Path(maskless.__file__).parent, tmp_path / "maskless", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "maskless"


def test_nowhere_to_write_a_cache(own_copy):
    """Files stand where the folders would go, which stops root too."""
    blocker = own_copy / "_cpu" / "codegen" / "__pycache__"
    blocker.touch()
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), blocker)
    assert run_python(NUMPY + "check(); print(ml.__file__)", PYTHONPATH=own_copy.parent, **places).startswith(
        str(own_copy)
    )
    assert not list(own_copy.parent.rglob("*.nbc"))


def test_raced_damaged_and_stale_caches(own_copy):
    environment = {"PYTHONPATH": own_copy.parent, "NUMBA_CACHE_DIR": own_copy.parent / "cache"}
    code = NUMPY + "check()\nprint(ml.keep_mask(999, 0.3, rng=1).mean() > 0.6)"
    assert [output_of(each) for each in [start_python(code, **environment) for _ in range(4)]] == ["True"] * 4
    files = sorted(environment["NUMBA_CACHE_DIR"].rglob("*.nbc"))
    os.truncate(files[0], 100)
    written = files[1].stat().st_mtime_ns
    assert run_python(code, **environment) == "True"
    assert (len(files), files[1].stat().st_mtime_ns) == (2, written)
    with (own_copy / "_cpu" / "kernels" / "philox.py").open("a") as helper:
        helper.write("\nPHILOX_MULTIPLIERS = 0, 0\n")  # for every width of vector, half of the draws become 0
    assert run_python(code.replace("check()\nprint", "print"), **environment) == "False"


def test_the_kernels_compile_to_neon():
    code = """
import numpy as np
from llvmlite import binding, ir
import numba
binding.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
import maskless.numpy as ml
from maskless._cpu.codegen import compile, target
from maskless._cpu.runtime import launch
from maskless._ops import attention, plan, problem
from maskless._core.mask import Draw
binding.initialize_all_targets(), binding.initialize_all_asmprinters()
machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+neon")

def cross_compile(program, options):
    module = ir.Module()
    compile.emit(module, "kernel", program, options)
    text = machine.emit_assembly(binding.parse_assembly(str(module)))
    print(target.VECTOR_NAME, "umull" in text and ".4s" in text)
    return compile.Kernel(0, lambda arguments: None, None)

launch.kernel = cross_compile
x = np.ones((8, 8), np.float16)
ml.bias_act_dropout(x, x[0], "gelu")
call = attention.AttentionForward(query=x, key=x, value=x, out=x.copy(), scale=1.0, diagonal=0, causal=False)
plan.run(call, Draw((0, 0), 0.1, 1.0), problem.Host())
"""
    assert run_python(code, NUMBA_CPU_NAME="generic").splitlines() == ["NEON True"] * 2


@pytest.mark.parametrize("hardware", ["ARM64", "AMD64"])
def test_a_python_that_runs_emulated_on_another_processor(hardware, tmp_path):
    code = f"import platform; platform.machine = lambda: {hardware!r}{NUMPY}print(check())"
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "None"


def test_an_upgrade_after_import_leaves_no_old_code_in_the_cache(own_copy):
    environment = {"PYTHONPATH": own_copy.parent, "NUMBA_CACHE_DIR": own_copy.parent / "cache"}
    code = """
        import sys, numpy as np, maskless.numpy as ml
        from pathlib import Path
        if sys.argv[1:]:
            source = Path(ml.__file__).parent / "_core" / "mask.py"
            source.write_text(source.read_text().replace("0xD2511F53", "0xD2511F55"))
        print(ml.keep_mask(64, 0.5, rng=1, packed=True).tolist())
    """
    old, new = run_python(code, "upgrade", **environment), run_python(code, **environment)
    assert old == str(maskless.numpy.keep_mask(64, 0.5, rng=1, packed=True).tolist()) != new


def test_machines_and_tools_that_share_a_cache_keep_their_own_kernels(tmp_path):
    imports = "import llvmlite, maskless.numpy as ml\nfrom maskless._cpu.codegen import target"
    changes = ["", "target.TRIPLE = 'x86_64-pc-windows-msvc'", "llvmlite.__version__ += '1'", ""]
    for change in changes:
        code = f"{imports}\n{change}\nml.keep_mask(9, 0.3)"
        run_python(code, NUMBA_CACHE_DIR=tmp_path)
    assert len(list(tmp_path.rglob("*.nbc"))) == 3


@pytest.mark.parametrize("delay", [0.02, 0.5])  # during the import of Numba, and during a compilation
@needs_fork
def test_a_fork_while_another_thread_compiles(tmp_path, delay):
    code = f"""{NUMPY}
import os, signal, sys, threading, time
def compile_many():
    for name in ("gelu", "silu", "relu", "gelu_tanh"):
        ml.bias_act_dropout(x[:9], x[:9], name)
threading.Thread(target=compile_many).start()
time.sleep(float(sys.argv[1]))
if not os.fork():
    signal.alarm(60)
    check()
    os._exit(0)
print(os.wait()[1])
"""
    assert run_python(code, delay, NUMBA_CACHE_DIR=tmp_path) == "0"


@needs_fork
def test_ctrl_c_at_any_point_of_a_first_call(tmp_path):
    """Each child interrupts itself at another Python call, LLVM's callbacks included, with a cold or a warm cache."""
    code = f"""{NUMPY}
import os, signal, sys, threading
import maskless._cpu.backend
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
def interrupted(wanted):
    def on_call(frame, event, argument):
        if event == "call" and frame.f_code.co_name == wanted:
            sys.setprofile(None), threading.setprofile(None)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    try:
        sys.setprofile(on_call), threading.setprofile(on_call)
        check()
    except KeyboardInterrupt:
        check()
        return True
for wanted in ("_raw_object_cache_notify", "_raw_object_cache_getbuffer", "unserialize_library", "_load", "launch"):
    if not os.fork():
        os._exit(0 if interrupted(wanted) else 1)
    print(os.wait()[1])
"""
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path).split() == ["0"] * 5


def test_every_thread_flushes_subnormals_as_the_caller_does():
    code = """
        import torch, maskless.torch as ours
        torch.set_num_threads(2)
        x = torch.full((1 << 22,), 1e-40)
        kept = int(ours.keep_mask(x.shape, 0.3, rng=1).sum())
        for flush in (True, False):
            torch.set_flush_denormal(flush)
            print({int(ours.dropout(x, 0.3, rng=1).view(torch.int32).count_nonzero()) / kept for _ in range(10)})
        print(bool((x * 2).all()))
    """
    assert run_python(code).split() == ["{0.0}", "{1.0}", "True"]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="this is no x86 processor")
def test_the_loads_that_only_zen_4_gets():
    code = """
import numpy as np, maskless.numpy as ml
for dtype in (np.float32, np.float64):
    x = np.arange(1000, dtype=dtype)
    assert np.array_equal(ml.dropout(x, 0.5, rng=1), ml.keep_mask(1000, 0.5, rng=1) * x * 2)
    print(x.dtype)
"""
    assert run_python(code, NUMBA_CPU_NAME="znver4").split() == ["float32", "float64"]
