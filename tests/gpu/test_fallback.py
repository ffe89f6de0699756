"""A GPU whose kernels fail. Without one, CPU tensors stand in, over a stub of the driver or Triton's interpreter."""

import re
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

import cases
import maskless.torch as ours
from attending import check_attention
from maskless import _race
from maskless import _reference as reference
from maskless._gpu import blocks, guard, health
from maskless.compat import lightseq
from support import DEVICE, ROOT, assert_close, assert_equal, normal, run_python, tensor

SHAPE = (2, 9, 40)
UNCOMPILABLE = {0: blocks.Block(48, 48)}  # Triton takes only powers of 2.


def warnings_of_all_cases():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in (cases.DROPOUT, cases.LAYER_NORM, cases.LINEAR, cases.ATTENTION) * 2:
            case.check(SHAPE, case.inputs(SHAPE))
        layer, x, dbias = lightseq.Dropout(lightseq.Config(0.3), 720, rng=5), tensor(normal(SHAPE)), tensor(normal(40))
        layer.dropout(x.clone(), x)
        layer.d_bias_dropout_residual(x, dbias, x)  # This is in place, so it must not run twice.
    expected = reference.bias_dropout_add_backward(normal(SHAPE), reference.keep_mask(SHAPE, 0.3, 5), 0.3)
    assert_close(x, expected[0])
    assert_close(dbias, expected[1])
    return [str(each.message) for each in caught if each.category is ours.MasklessWarning]


@pytest.fixture
def first_use(monkeypatch):
    from variants import forget_launches

    monkeypatch.setattr(health, "_TROUBLES", {})
    monkeypatch.setattr(guard, "_has_warned", False)
    health.warn_of_trouble.cache_clear()
    forget_launches()
    yield
    forget_launches()


def on_a_gpu(test):
    needs_one = pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="needs a GPU")
    return pytest.mark.kernels(needs_one(pytest.mark.usefixtures("first_use")(test)))


@on_a_gpu
@pytest.mark.parametrize("table", ["flat", "sums", "norm", "norm backward", "linear forward", "attention float32"])
def test_a_kernel_that_does_not_compile(table, monkeypatch):
    monkeypatch.setitem(blocks.TABLES, table, UNCOMPILABLE)
    (warning,) = warnings_of_all_cases()
    assert "could not be compiled" in warning
    assert "Please report" in warning


@on_a_gpu
@pytest.mark.parametrize("failing", ["attention forward", "attention keys"])
@pytest.mark.parametrize("mask", [None, "bool", "bfloat16"])
def test_attention_with_one_direction_on_each_back_end(failing, mask, monkeypatch):
    monkeypatch.setitem(blocks.TABLES, failing, UNCOMPILABLE)
    shown = np.arange(40) < np.array([0, 25])[:, None, None, None]
    masks = {None: None, "bool": tensor(shown), "bfloat16": tensor(np.where(shown, 2, -np.inf).astype("bfloat16"))}
    inputs = [tensor(normal((2, heads, 40, 16), "bfloat16", seed), True) for seed, heads in enumerate((4, 2, 2))]
    with pytest.warns(ours.MasklessWarning, match=failing.replace(" ", "_")):
        check_attention(*inputs, masks[mask], enable_gqa=True)


@on_a_gpu
def test_a_gpu_that_is_too_old(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.version, "hip", None)
    (warning,) = warnings_of_all_cases()
    assert "compute capability 7.5" in warning
    ours.patch(model := torch.nn.Dropout(0.3))
    x = torch.ones(2, 50, device=DEVICE)
    for key in (1, 2):
        run = ours.keyed(model, key, [4, 9])(model)
        assert_equal(run(x), run(x.cpu()))
    assert {site.drawn_by for site in ours.audit(model, lambda: model(x)).sites} == {"torch"}


def report_without_a_gpu(scenario, folder):
    from maskless._gpu.runtime import launch
    from maskless._ops import plan
    from maskless.torch._operations import attention
    from stub_driver import StubDriver

    StubDriver(folder)
    plan._BY_DEVICE["cpu"] = plan._BY_DEVICE["cuda"]
    attention.uses_cpu_kernels = lambda x: False
    answers = {"is_available": True, "is_current_stream_capturing": False, "get_device_capability": (9, 0)}
    mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=each) for name, each in answers.items()}).start()
    if scenario == "the driver computes nothing":
        launch.backend_for = lambda device: "cuda"
    if scenario == "one kernel fails":
        blocks.TABLES["norm backward"] = UNCOMPILABLE
    print(warnings_of_all_cases())


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("scenario", "complaint"),
    [("all is well", ""), ("the driver computes nothing", "drew a wrong mask"), ("one kernel fails", "norm")],
)
def test_without_a_gpu(scenario, complaint, tmp_path):
    code = """
        import sys
        sys.path[:0] = [f"{sys.argv[1]}/{each}" for each in ("tests/gpu", "tests/helpers", "benchmarks")]
        from test_fallback import report_without_a_gpu
        report_without_a_gpu(*sys.argv[2:])
    """
    found = run_python(code, ROOT, scenario, tmp_path, TRITON_INTERPRET=int("driver" not in scenario))
    assert found.count("Please report") == bool(complaint)
    assert complaint in found


@pytest.mark.heavy
def test_the_table_for_a_report():
    command = [sys.executable, "-m", "maskless", "--device", "cpu"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")][2:]
    assert [row[1] for row in rows] == ["ok"] * 9
    assert all(float(row[4]) > 0 for row in rows[:-1])


def test_the_table_shows_a_wrong_mask_and_goes_on_after_an_error(monkeypatch, capsys):
    case = _race._CASES["dropout"]
    others = {"other key": lambda x, rng: ours.dropout(x, 0.1, rng=rng + 1), "raises": lambda x, rng: 1 / 0}
    monkeypatch.setattr(_race, "_CASES", {name: case._replace(ours=each) for name, each in others.items()})
    assert not _race.report(torch.device("cpu"))
    assert re.search(r"other key .* WRONG.*\n.*raises .* FAILED.*\n.*XeTLA .* ok", capsys.readouterr().out)
