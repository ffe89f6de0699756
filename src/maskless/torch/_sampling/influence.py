"""Follows a read of `training` to all that it decides: through variables, branches, calls, results and attributes."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from maskless.torch._code.flow import dotted
from maskless.torch._code.members import names_in
from maskless.torch._code.references import is_library
from maskless.torch._sampling.outline import DROPOUT_NAME, Outline
from maskless.torch._sampling.scope import (
    CONVERSIONS,
    Scope,
    calls_in,
    inside,
    is_pure,
    last_name,
    rate_arguments,
    scopes_of,
    targets_of,
)
from maskless.torch._sites.catalogue import MULTI_HEAD
from maskless.torch._sites.leftovers import scripted_dropout_in

Callers = tuple[tuple[Scope, ast.Call], ...]  # A value came into its function through these calls.
_Way = ast.stmt | ast.expr
_MULTI_HEAD_RATE = 10  # This is the rate's place among the arguments of `multi_head_attention_forward`.
_PASSING_ON = (ast.BoolOp, ast.Tuple, ast.List, ast.ListComp, ast.Starred, ast.IfExp)
_CONTROLLING = (ast.stmt, ast.ListComp, ast.GeneratorExp, ast.Lambda)
_JUMPS = (ast.Return, ast.Break, ast.Continue)
_ADDING = ("update", "setdefault", "append")


class Verdict(NamedTuple):
    """Says what a read decides. "unknown" is code that we cannot read, and "entangled" is surely dropout and more."""

    kind: Literal["dropout", "other", "unknown", "unexplained", "entangled"]
    reason: str = ""
    test: ast.expr | None = None  # If the read stands in this test, nothing is amiss where it does not tip the test.


class Signal(NamedTuple):
    """Describes a value that depends on `training`."""

    # A "rate" is a constant in one of the modes. Any other "value" may well be data, so only certain findings count.
    kind: Literal["flag", "rate", "value"] = "flag"
    sign: int = 1  # It is 1 if the value is true in training, -1 if it is false then, and 0 if that is not known.
    key: str = ""  # A dictionary holds the value under this key.


def _after(scope: Scope, statement: ast.AST, jump: ast.AST) -> list[ast.stmt]:
    """Returns the statements that a `return`, `break` or `continue` inside this one would skip."""
    parent = scope.parents[statement]
    blocks = (block for _, block in ast.iter_fields(parent) if isinstance(block, list) and statement in block)
    rest = next((block[block.index(statement) + 1 :] for block in blocks), [])
    is_last = isinstance(parent, ast.FunctionDef) or (
        isinstance(parent, ast.For | ast.While) and not isinstance(jump, ast.Return)
    )
    return rest if is_last or (rest and isinstance(rest[-1], _JUMPS)) else rest + _after(scope, parent, jump)


def _ways(scope: Scope, branch: ast.If | ast.IfExp) -> tuple[Sequence[_Way], Sequence[_Way]]:
    """Returns the code of a branch's two ways. What follows a jump in one way counts as part of the other."""
    if isinstance(branch, ast.IfExp):
        return [branch.body], [branch.orelse]
    ways = branch.body, branch.orelse
    jumps = [way[-1] for way in ways if way and isinstance(way[-1], _JUMPS)]
    rest = _after(scope, branch, jumps[0]) if jumps else []
    first, second = (way if way and isinstance(way[-1], _JUMPS) else way + rest for way in ways)
    return first, second


def _callees_in(nodes: Iterable[ast.AST]) -> list[ast.expr]:
    return [each.func for each in calls_in(nodes)]


def _value_of(way: ast.AST) -> Any:
    return getattr(way, "value", None) if isinstance(way, ast.stmt) else way


def _alternatives(scope: Scope, way: ast.AST, ways: Sequence[ast.AST]) -> list[ast.AST]:
    """Returns all the code that may give the value which this statement or expression gives."""
    if not (targets := list(map(ast.unparse, targets_of(way)))):
        return [each for each in ways if isinstance(each, ast.Return | ast.expr)]
    return [each for each in scope.nodes if list(map(ast.unparse, targets_of(each))) == targets]


def _is_constant(node: ast.AST | None) -> bool:
    parts = node.values if isinstance(node, ast.Dict) else node.elts if isinstance(node, ast.Tuple) else [node]
    return all(isinstance(each, ast.Constant) for each in parts)


class _Influence:
    def __init__(self, seen: Iterable[tuple[ast.AST, Signal]] = ()) -> None:
        self.seen = set(seen)
        self.drops, self.has_other_use, self.is_copied = False, False, False
        self.doubts: list[Verdict] = []

    def _doubt(self, scope: Scope, node: ast.stmt | ast.expr, what: str, test: ast.expr | None = None) -> None:
        self.doubts.append(Verdict("unexplained", f"line {node.lineno} of {scope.function.__qualname__} {what}", test))

    def follow(self, scope: Scope, node: ast.AST, signal: Signal, callers: Callers = ()) -> None:
        """Notes all that `node`, an expression whose value is the signal, decides."""
        if (node, signal) in self.seen:
            return
        self.seen.add((node, signal))
        parent = scope.parents[node]
        if isinstance(parent, ast.If | ast.IfExp) and node is parent.test:
            if signal.kind != "value":
                self._branch(scope, parent, signal, callers)
        elif isinstance(parent, ast.UnaryOp):
            self.follow(scope, parent, signal._replace(sign=-signal.sign), callers)
        elif isinstance(parent, ast.Compare):
            if signal.kind == "rate" and any(map(scope.is_draw, inside([parent]))):
                self._doubt(scope, parent, "compares a rate that depends on `training` with random numbers")
            is_same = ast.unparse(parent).endswith((" is True", " == True"))
            self.follow(scope, parent, signal if is_same else signal._replace(sign=0), callers)
        elif isinstance(parent, ast.BinOp) or (isinstance(parent, ast.Subscript) and node is parent.slice):
            if signal.kind == "flag":
                self._follow_as_rate(scope, parent, callers)
            else:
                self.follow(scope, parent, Signal(signal.kind, 0), callers)
        elif isinstance(parent, ast.Dict):
            key = next((key for key, value in zip(parent.keys, parent.values, strict=True) if value is node), None)
            self.follow(scope, parent, signal._replace(key=str(getattr(key, "value", signal.key))), callers)
        elif isinstance(parent, ast.Subscript):
            if isinstance(parent.ctx, ast.Load) and signal.key in ("", getattr(parent.slice, "value", signal.key)):
                self.follow(scope, parent, signal._replace(key=""), callers)
        elif isinstance(parent, ast.Attribute) and parent.attr in ("get", "pop", "item"):
            self.follow(scope, scope.parents[parent], signal._replace(key=""), callers)
        elif isinstance(parent, ast.Attribute) and parent.attr == signal.key:
            self.follow(scope, parent, signal._replace(key=""), callers)
        elif isinstance(parent, ast.BoolOp) and signal.kind == "flag" and scope.droppers_in(_callees_in([parent])):
            self._doubt(scope, parent, "drops in a condition that reads `training`")
        elif isinstance(parent, _PASSING_ON):
            self.follow(scope, parent, signal, callers)
        elif isinstance(parent, ast.keyword | ast.Call) and node is not getattr(parent, "func", None):
            argument = parent if isinstance(parent, ast.keyword) else node
            self._passed(scope, scope.parents[argument], argument, signal, callers)
        else:
            self._kept(scope, parent, signal, callers)

    def _follow_as_rate(self, scope: Scope, node: ast.expr, callers: Callers) -> None:
        """A product such as `self.p * self.training` is a rate, whose other uses do not matter if dropout gets it."""
        rate = _Influence(self.seen)
        rate.follow(scope, node, Signal("rate", 0), callers)
        self.drops |= rate.drops
        self.has_other_use |= not rate.drops
        self.doubts += [] if rate.drops else rate.doubts

    def _kept(self, scope: Scope, statement: ast.AST, signal: Signal, callers: Callers) -> None:
        """Follows the signal through a statement that assigns or returns it."""
        if isinstance(statement, ast.Return):
            self._returned(scope, statement, signal, callers)
        elif not targets_of(statement):
            self._not_understood(scope, statement, signal)
        elif isinstance(statement, ast.NamedExpr):
            self.follow(scope, statement, signal, callers)
        for target in targets_of(statement):
            self._assigned(scope, target, signal, callers)

    def _not_understood(self, scope: Scope, user: ast.AST, signal: Signal) -> None:
        """Notes that a loop, a `match` or a default argument uses the signal. That matters if it holds dropout."""
        self.has_other_use = True
        whole = scope.parents[user] if isinstance(user, ast.comprehension | ast.arguments) else user
        may_matter = signal.kind != "value" and not isinstance(whole, ast.Expr)
        if may_matter and isinstance(whole, _CONTROLLING) and scope.droppers_in([whole]):
            self._doubt(scope, whole, "lets `training` decide code that may drop, in a form that is not known")

    def _assigned(self, scope: Scope, target: ast.expr, signal: Signal, callers: Callers) -> None:
        path = dotted(target)
        if isinstance(target, ast.Tuple):
            parts = [_Influence(self.seen) for _ in target.elts]
            for part, each in zip(parts, target.elts, strict=True):
                part._assigned(scope, each, signal, callers)
            if all(each.drops for each in parts):
                self.drops = True
            elif any(each.drops for each in parts):
                self._doubt(scope, target, "sets dropout's variables together with others")
        elif isinstance(target, ast.Subscript):
            self._assigned(scope, target.value, signal._replace(key=str(getattr(target.slice, "value", ""))), callers)
        elif isinstance(target, ast.Attribute) and scope.is_dropout(ast.Call(target.value, [], [])):
            self.drops = True
        elif len(path) == 2 and path[0] == scope.own_name:
            self.attribute(scope.outline, path[1], signal)
        else:
            self.is_copied |= signal.kind == "flag" and not callers
            for load in scope.loads_of(path):
                self.follow(scope, load, signal, callers)

    def attribute(self, outline: Outline | None, name: str, signal: Signal) -> bool:
        """Follows an attribute, a property or a method of the module, and tells whether its own code reads it."""
        scopes = [] if outline is None else scopes_of(outline, lambda _, function: name in names_in(function))
        loads = [(each, load) for each in scopes for load in each.loads_of((each.own_name, name))]
        for each, load in loads:
            parent = each.parents[load]
            self.follow(each, parent if getattr(parent, "func", None) is load else load, signal)
        return bool(loads)

    def _returned(self, scope: Scope, statement: ast.Return, signal: Signal, callers: Callers) -> None:
        inner = [each for each in scope.nodes[1:] if isinstance(each, ast.FunctionDef) and statement in ast.walk(each)]
        name = scope.definition.name
        if inner:
            for load in scope.loads_of((inner[-1].name,)):
                self.follow(scope, scope.parents[load], signal, callers)
        elif callers:
            self.follow(*callers[-1], signal, callers[:-1])
        elif name == "forward" or self.attribute(scope.outline, name, signal) or signal.kind == "value":
            self.has_other_use |= name == "forward"
        elif DROPOUT_NAME.search(name):
            self.drops = True
        elif scope.outline is None or scope.outline.may_drop:
            self._doubt(scope, statement, "returns a value that depends on `training` to code that is not known")

    def _passed(self, scope: Scope, call: Any, argument: Any, signal: Signal, callers: Callers) -> None:
        keyword = (argument.arg or signal.key) if isinstance(argument, ast.keyword) else ""
        if isinstance(argument, ast.keyword) and not argument.arg:
            signal = signal._replace(key="")
        if last_name(call) in _ADDING and isinstance(call.func, ast.Attribute):
            self._assigned(scope, call.func.value, signal._replace(key=keyword or signal.key), callers)
            return
        if last_name(call) == "getattr" and signal.kind != "value" and scope.outline and scope.outline.may_drop:
            self._doubt(scope, call, "chooses an attribute by `training`")
        if last_name(call) in CONVERSIONS:
            self.follow(scope, call, signal._replace(key=keyword or signal.key), callers)
            return
        real = call
        if call.args[:1] not in ([], [argument]) and (last_name(call) == "partial" or "checkpoint" in last_name(call)):
            call = ast.Call(call.args[0], call.args[1:], call.keywords)
        is_input = keyword in ("input", "x", "inplace") or call.args[:1] == [argument]
        callees = scope.callees(call.func)
        if argument in rate_arguments(call) or DROPOUT_NAME.search(keyword):
            self.drops = True
        elif scope.is_dropout(call) and (signal.kind != "value" or scope.is_torchs_dropout(call.func) or not callees):
            is_attention = last_name(call) == MULTI_HEAD  # Most of its arguments are tensors.
            is_rate = keyword == "p" or call.args[_MULTI_HEAD_RATE if is_attention else 1 :][:1] == [argument]
            is_setting = is_rate if signal.kind == "value" or (is_attention and signal.kind == "rate") else not is_input
            self.drops |= is_setting
            self.has_other_use |= not is_setting
        elif callees:
            for callee, bound in callees if len(callers) < (1 if signal.kind == "value" else 4) else ():
                place = call.args.index(argument) + bound if argument in call.args else None
                name, key = _parameter(callee.definition.args, place, keyword)
                for load in callee.loads_of((name,)):
                    self.follow(callee, load, signal._replace(key=key or signal.key), (*callers, (scope, real)))
        elif signal.kind == "rate" and scope.draws_a_mask([scope.definition]):
            self._doubt(scope, real, "gives a rate that depends on `training` to a mask that is drawn by hand")
        elif signal.kind == "value" or _is_known(scope, call, signal):
            self.has_other_use = True
        else:
            self._doubt(scope, real, f"passes `training` on to {ast.unparse(call.func)}, whose code is not known")
            self.doubts[-1] = self.doubts[-1]._replace(kind="unknown")

    def _value_in(self, scope: Scope, way: ast.AST, ways: Sequence[ast.AST], callers: Callers) -> "_Influence":
        """Returns the influence of the value that one way of a branch gives."""
        found, value = _Influence(self.seen), _value_of(way)
        is_rate = any(_is_constant(_value_of(each)) for each in _alternatives(scope, way, ways))
        if isinstance(way, ast.Expr) and last_name(value) in _ADDING and value.args:
            value, is_rate = value.args[-1], True
        if value is not None and (is_pure(value) or (is_rate and not scope.droppers_in([value]))):
            for key in [getattr(each, "value", "") for each in getattr(value, "keys", ())] or [""]:
                signal = Signal("rate" if is_rate else "value", 0, str(key))
                found.follow(scope, value if isinstance(way, ast.stmt) else scope.parents[way], signal, callers)
        return found

    def _branch(self, scope: Scope, branch: ast.If | ast.IfExp, signal: Signal, callers: Callers) -> None:
        first, second = _ways(scope, branch)
        values = {each: self._value_in(scope, each, [*first, *second], callers) for each in (*first, *second)}
        self.seen.update(*(each.seen for each in values.values()))

        def drops(way: Sequence[_Way]) -> bool:
            is_called = any(scope.is_dropout(each) or rate_arguments(each) for each in calls_in(way))
            return is_called or any(values[each].drops for each in way)

        is_plain = all(values[each].drops or scope.only_drops(each) for each in values)
        is_plain = is_plain or scope.without_dropout(first) == scope.without_dropout(second)
        # Where only evaluation's way drops, the test is about something else, as it is in layer drop.
        trained_ways = [way for sign, way in ((1, first), (-1, second)) if signal.sign != -sign]
        if is_plain and (any(map(drops, trained_ways)) or any(each.drops for each in values.values())):
            self.drops = True
            return
        self.has_other_use = True
        if any("checkpoint" in last_name(callee) for callee in _callees_in(values)):
            return
        self.doubts += [doubt._replace(test=branch.test) for each in values.values() for doubt in each.doubts]
        for sign, trained, other in ((1, first, second), (-1, second, first)):
            if signal.sign == -sign:
                continue
            if drops(trained) and not drops(other):
                self._doubt(scope, branch, "makes dropout and other code depend on `training` together", branch.test)
                is_named_so = any(DROPOUT_NAME.search(last_name(each)) for each in calls_in(trained))
                if signal.sign and not callers and is_named_so:
                    self.doubts[-1] = self.doubts[-1]._replace(kind="entangled")
            elif scope.draws_a_mask(trained):
                self._doubt(scope, branch, "draws a mask by hand, in training only", branch.test)
            elif signal.sign and (more := scope.droppers_in(trained) - scope.droppers_in(other)):
                self._doubt(scope, branch, f"runs {min(more)}, which may drop, in training only", branch.test)

    def verdict(self, scope: Scope, read: ast.expr) -> Verdict:
        if entangled := [each for each in self.doubts if each.kind == "entangled"]:
            return entangled[0]
        if self.drops and (self.has_other_use or self.doubts):
            where = f"line {read.lineno} of {scope.function.__qualname__}"
            reason = f"{where} reads `training` once, for dropout and for other code"
            return Verdict("entangled" if self.is_copied and not self.doubts else "unexplained", reason)
        return Verdict("dropout") if self.drops else next(iter(self.doubts), Verdict("other"))


def _parameter(parameters: ast.arguments, place: int | None, keyword: str) -> tuple[str, str]:
    """Returns the parameter that takes an argument, and the argument's key if that parameter is `**kwargs`."""
    placed = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
    if place is not None:
        return placed[place] if place < len(placed) else getattr(parameters.vararg, "arg", ""), ""
    if keyword in (*placed, *(each.arg for each in parameters.kwonlyargs)):
        return keyword, ""
    return getattr(parameters.kwarg, "arg", ""), keyword


def _is_known(scope: Scope, call: ast.Call, signal: Signal) -> bool:
    """Tells whether a callee whose code we have not read can be taken to have no dropout."""
    if last_name(call) == "train" or (scope.outline is not None and not scope.outline.may_drop):
        return True
    functions: list[Any] = [each for each in scope.meanings(call.func) if callable(each)]
    if functions:
        return all(
            is_library(each) if hasattr(each, "__code__") else not scripted_dropout_in(each) for each in functions
        )
    return signal.kind != "flag" and dotted(call.func)[:1] != (scope.own_name,)


def verdict_on(scope: Scope, read: ast.expr, callers: Callers = ()) -> Verdict:
    influence = _Influence()
    influence.follow(scope, read, Signal(), callers)
    return influence.verdict(scope, read)


def verdict_on_attribute(outline: Outline, name: str) -> Verdict:
    """Returns what an attribute that `train` sets decides. It may be a flag or a rate."""
    influence = _Influence()
    influence.attribute(outline, name, Signal("rate", 0))
    return Verdict("dropout") if influence.drops else next(iter(influence.doubts), Verdict("other"))
