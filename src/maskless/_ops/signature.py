"""Defines a kernel's signature, the one source of its checks, overlap rules, new outputs and back ends' arguments.

A signature is generic in what stands for an operand and for a number. A front end fills it with arrays and floats, the
plan with layouts, and a CPU kernel with rows and run-time values.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    Protocol,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
)

from maskless._core.layout import FLOATS, MASK_DTYPES, tuple_getter
from maskless._core.mask import Ints

A = TypeVar("A")  # A is an operand.
if TYPE_CHECKING:
    import typing_extensions

    N = typing_extensions.TypeVar("N", default=float)  # N is a number. `typing` has defaults from Python 3.13 on.
else:
    N = TypeVar("N")


class Shaped(Protocol):
    @property
    def shape(self) -> Ints: ...


Operands = Mapping[str, Shaped]
ShapeRule = Callable[[Operands, Ints], Ints]  # A rule takes the call's operands and the shape of what is dropped.


def full(operands: Operands, shape: Ints) -> Ints:
    return shape


def per_column(operands: Operands, shape: Ints) -> Ints:
    """An input of this shape applies to every row, and an output is a sum over all rows."""
    return shape[-1:]


def per_row(operands: Operands, shape: Ints) -> Ints:
    return (*shape[:-1], 1)


def bits(operands: Operands, shape: Ints) -> Ints:
    return ((math.prod(shape) + 7) // 8,)


class Role(NamedTuple):
    shape: ShapeRule
    is_written: bool = False
    dtypes: Sequence[str] = FLOATS
    broadcasts: bool = False

    @property
    def is_data(self) -> bool:
        """Tells whether this may be used in place. A kernel reads each such element before it writes there."""
        return self.shape is full and self.dtypes is FLOATS and not self.broadcasts

    @property
    def is_column_sum(self) -> bool:
        return self.is_written and self.shape is per_column


Input = Annotated[A, Role(full)]
Output = Annotated[A, Role(full, is_written=True)]
PerColumn = Annotated[A, Role(per_column)]
ColumnSums = Annotated[A, Role(per_column, is_written=True)]
PerRow = Annotated[A, Role(per_row)]
RowSums = Annotated[A, Role(per_row, is_written=True)]
MaskInput = Annotated[A, Role(full, dtypes=MASK_DTYPES)]
MaskOutput = Annotated[A, Role(full, is_written=True, dtypes=MASK_DTYPES)]
BitsInput = Annotated[A, Role(bits, dtypes=("uint8",))]
BitsOutput = Annotated[A, Role(bits, is_written=True, dtypes=("uint8",))]
BroadcastInput = Annotated[A, Role(full, dtypes=MASK_DTYPES, broadcasts=True)]
BroadcastSum = Annotated[A, Role(full, is_written=True, broadcasts=True)]


class New(NamedTuple):
    """Stands in for an output that is to be allocated, in the shape that its role gives."""

    dtype: Any
    order: Literal["like the first operand", "contiguous"] | Ints = "like the first operand"  # A tuple lists axes.


def _role_of(annotation: object) -> Role | None:
    options = (annotation, *get_args(annotation))
    return next((get_args(each)[1] for each in options if get_origin(each) is Annotated), None)


def _choices_of(annotation: object) -> tuple[object, ...]:
    """Returns the values that a field of literals may have, or nothing if it has another type."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    if annotation is type(None):
        return (None,)
    return tuple(choice for each in get_args(annotation) for choice in _choices_of(each))


@dataclass_transform(kw_only_default=True)
class Signature(Generic[A, N]):
    """A field with a role is an operand, and one of type `N` a number. Any other is compiled into the kernel."""

    ROLES: ClassVar[dict[str, Role]]
    REQUIRED: ClassVar[list[str]]
    NUMBERS: ClassVar[list[str]]
    STATICS: ClassVar[dict[str, tuple[object, ...]]]  # Each has its choices, if it is limited to some.
    operands: ClassVar["staticmethod[[object], tuple[Any, ...]]"]
    numbers: ClassVar["staticmethod[[object], tuple[float, ...]]"]
    statics: ClassVar["staticmethod[[object], tuple[object, ...]]"]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(kw_only=True, eq=False)(cls))  # type: ignore[arg-type]
        cls.ROLES = {each.name: role for each in fields if (role := _role_of(each.type))}
        cls.REQUIRED = [each.name for each in fields if each.name in cls.ROLES and each.default is not None]
        cls.NUMBERS = [each.name for each in fields if each.type is N]  # type: ignore[misc]
        others = [each for each in fields if each.name not in (*cls.ROLES, *cls.NUMBERS)]
        cls.STATICS = {each.name: _choices_of(each.type) for each in others}
        cls.operands, cls.numbers, cls.statics = (
            staticmethod(tuple_getter(operator.attrgetter, list(names)))
            for names in (cls.ROLES, cls.NUMBERS, cls.STATICS)
        )

    def dropped_shape(self) -> Ints:
        """Returns the shape of the tensor whose elements get a decision each. The operands must have shapes."""
        return tuple(next(each for each in self.operands(self) if each is not None).shape)


class Form(NamedTuple):
    """Holds a signature with its compile-time fields chosen."""

    signature: type[Signature]
    statics: tuple[object, ...]

    @property
    def named_statics(self) -> dict[str, object]:
        return dict(zip(self.signature.STATICS, self.statics, strict=True))

    def fill(self, operands: Mapping[str, object], numbers: Sequence[object] | None = None) -> Any:
        names = self.signature.NUMBERS
        named = dict.fromkeys(names) if numbers is None else dict(zip(names, numbers, strict=True))
        return self.signature(**operands, **named, **self.named_statics)
