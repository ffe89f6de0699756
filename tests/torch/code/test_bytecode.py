"""`patch` knows the running Python's bytecode, and leaves code alone when it does not."""

import dis
import inspect
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskless.torch as ours
from maskless.torch._code import bytecode
from support import run_python

RATES = {F.dropout: 0.3}


def test_every_opcode_that_we_name_is_listed_and_exists():
    named = set(re.findall(r'"([A-Z]+(?:_[A-Z]+)*)"', inspect.getsource(bytecode))) - {"NULL", "JUMP"}
    named -= bytecode.OTHER_OPCODES_WITH_NAMES
    assert named == set(bytecode.OPCODES)
    expected = {name for name, versions in bytecode.OPCODES.items() if sys.version_info.minor in versions}
    real = {name for name, number in dis.opmap.items() if number < 256}
    assert expected == named & real


def test_every_opcode_that_takes_a_name_is_known():
    naming = {name for name, number in dis.opmap.items() if number in (*dis.hasname, *dis.hasfree) and number < 256}
    known = bytecode.OPCODES.keys() | bytecode.OTHER_OPCODES_WITH_NAMES
    assert {name for name in naming if not name.startswith("INSTRUMENTED")} <= known


class LooksUpItsRate(nn.Module):
    rate: float

    def forward(self, x):
        return F.dropout(x, RATES[F.dropout])


def test_a_function_that_is_also_a_key_and_a_class_with_annotations():
    model = LooksUpItsRate()
    ours.patch(model)
    assert [site.drawn_by for site in ours.audit(model, lambda: model(torch.ones(9))).sites] == ["maskless"]
    assert inspect.get_annotations(type(model)) == {"rate": float}


@pytest.mark.parametrize(("opcode", "left"), [("IS_OP", "['0', '1']"), ("DELETE_ATTR", "['1']")])
def test_a_python_with_other_opcodes(opcode, left):
    code = f"""
        import dis, torch, torch.nn.functional as F
        def renamed(name):
            return "RENAMED" if name == {opcode!r} else name
        dis.opmap = {{renamed(name): number for name, number in dis.opmap.items()}}
        dis.opname = dis._all_opname = list(map(renamed, getattr(dis, "_all_opname", dis.opname)))
        import maskless.torch as ours

        class Deletes(torch.nn.Module):
            def forward(self, x):
                self.last = x
                del self.last
                return F.dropout(x)

        model = torch.nn.Sequential(torch.nn.Dropout(), Deletes())
        report = ours.patch(model)
        sites = ours.audit(model, lambda: model(torch.ones(9))).sites
        assert all("bytecode" in reason for reason in report.left.values()), report
        assert list(report.left) == [site.module for site in sites if site.drawn_by == "torch"], (report, sites)
        assert not report.taken.keys() & report.left.keys()
        print(list(report.left))
    """
    assert run_python(code) == left
