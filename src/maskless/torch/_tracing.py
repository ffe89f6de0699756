"""Holds the private names through which we read and steer Dynamo while it traces."""

import threading
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from maskless.torch._internals import runs_while_tracing

_Result = TypeVar("_Result")


class _Traced(threading.local):
    result: object = None  # This is what the latest function that `peeking` called has returned.


_TRACED = _Traced()
_FAILURES = WeakIdKeyDictionary()  # This holds, for each frame that is being compiled, the attempts that have failed.


def _translator(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _value_of(variable: Any, translator: Any) -> Any:
    """Returns what one of Dynamo's variables stands for. A tensor is fake, and a length may be symbolic."""
    kinds, variable = torch._dynamo.variables, variable.realize()
    if isinstance(variable, kinds.TensorVariable | kinds.SymNodeVariable):
        value = variable.as_proxy().node.meta["example_value"]
        return float(value) if isinstance(value, torch.SymFloat) else value
    if isinstance(variable, kinds.NestedUserFunctionVariable):
        contents = map(translator.output.side_effects.load_cell, getattr(variable.closure, "items", ()))
        cells = tuple(CellType(_value_of(each, translator)) for each in contents)
        return FunctionType(variable.get_code(), variable.f_globals, closure=cells)
    if isinstance(variable, kinds.NamedTupleVariable):
        return variable.python_type()(*[_value_of(each, translator) for each in variable.items])
    if isinstance(variable, kinds.BaseListVariable) and variable.python_type() in (tuple, list, torch.Size):
        return variable.python_type()([_value_of(each, translator) for each in variable.items])
    if isinstance(variable, kinds.ConstDictVariable):
        return {key.vt.as_python_constant(): _value_of(each, translator) for key, each in variable.items.items()}
    return variable.value if isinstance(variable, kinds.UserDefinedObjectVariable) else variable.as_python_constant()


def _peek(context: Any) -> None:
    translator = _translator(context)
    function, *args = _value_of(translator.symbolic_locals["call"], translator)
    _TRACED.result = function(*args)


@runs_while_tracing
def _peeked() -> Any:
    return _TRACED.result


def peeking(*call: Any) -> Any:
    """Calls a function with the other arguments as Dynamo traces, and returns the constant that it gives.

    Unlike with `runs_while_tracing`, nothing guards on a module's identity, so that layers can share one graph.
    """
    from torch._dynamo.comptime import comptime

    comptime(_peek)
    return _peeked()


def _attempt(context: Any) -> None:
    translator, callers = _translator(context), []
    variables, frame = translator.symbolic_locals, translator
    while (frame := frame.parent) is not None:
        callers.append((frame.f_code, frame.instruction_pointer))
    failures, place = _FAILURES.setdefault(translator.speculation_log, {}), tuple(callers)
    if place in failures:
        variables["result"] = torch._dynamo.variables.ConstantVariable.create(failures[place])
        return
    try:
        variables["result"] = variables["work"].call_function(translator, [], {})
    except torch._dynamo.exc.RestartAnalysis:
        raise
    except Exception as error:
        summary = str(error).strip().partition("\n")[0][:160]
        failures[place] = f"torch {torch.__version__} cannot compile it for any count of samples: {summary}"
        translator.speculation_log.clear()
        raise torch._dynamo.exc.RestartAnalysis from None


def attempted(work: Callable[[], _Result]) -> _Result | str:
    """Traces the work with no break of the graph. If that fails, Dynamo starts the frame again, and this says why."""
    from torch._dynamo.comptime import comptime

    result: Any = None
    comptime(_attempt)
    return result


def _traced_graph() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output


def is_changed_in_trace(objects: Iterable[object]) -> bool:
    """Tells whether traced code has changed one of these, or a global. That happens only after the graph has run."""
    effects, numbers = _traced_graph().side_effects, set(map(id, objects))
    return any(
        (number in numbers or isinstance(variable, torch._dynamo.variables.NewGlobalVariable))
        and effects.is_modified(variable)
        for number, variable in effects.id_to_variable.items()
    )


def unknown_length(least: int, most: Any) -> int:
    """Acts as `new_dynamic_size` does in a fake kernel, but needs no option of the compiler's."""
    from torch._library.fake_impl import allocate_size

    return allocate_size(torch.library.get_ctx()._shape_env, least, most if type(most) is int else None)


def conditions_on(length: Any) -> list[object]:
    """Returns what traced code has come to assume of an unknown length, and would check only as it runs."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    symbols = free_unbacked_symbols(length) if isinstance(length, torch.SymInt) else ()
    checks = (each for symbol in symbols for each in length.node.shape_env.deferred_runtime_asserts.get(symbol, ()))
    return [each.expr for each in checks] if symbols else [f"it is {length}"]


def _inner_graphs() -> list[torch.fx.GraphModule]:
    return [each for each in _traced_graph().nn_modules.values() if isinstance(each, torch.fx.GraphModule)]


def calls_on(length: Any) -> Iterator[torch.fx.Node]:
    """Yields the calls in the graph that Dynamo is tracing whose result has this unknown length in its shape."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    symbols = free_unbacked_symbols(length)
    for graph in (_traced_graph().current_tracer.graph, *(each.graph for each in _inner_graphs())):
        for node in graph.nodes:
            value = node.meta.get("example_value") if node.op == "call_function" else None
            if isinstance(value, Tensor) and free_unbacked_symbols(value) & symbols:
                yield node


def redirect_calls_on(length: Any, stand_in_for: Callable[[Any], Any]) -> None:
    for node in calls_on(length):
        node.target = stand_in_for(node.target)
    for each in _inner_graphs():
        each.recompile()


def example_length(length: Any) -> int:
    """Returns the value that a symbolic length had when it was traced, and adds no guard."""
    return length.node.hint if isinstance(length, torch.SymInt) else length


def is_plain_fake(tensor: Tensor) -> bool:
    return type(tensor) is torch._subclasses.FakeTensor and tensor.layout is torch.strided


def compiles_for_cuda_graphs() -> bool:
    """Tells whether the back end that Dynamo is tracing for will capture what it compiles."""
    backend = _traced_graph().compiler_fn
    name = getattr(backend, "_compiler_name", None)
    options = backend.get_compiler_config() if name == "inductor" else {}
    return name == "cudagraphs" or bool(options.get("triton.cudagraphs"))
