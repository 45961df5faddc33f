"""The types that the public methods take, for editors and type checkers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field
from typing import Any, ClassVar, Protocol

import numpy as np


class Array(Protocol):
    """A NumPy or Arrow array, a tensor on the host, or a pandas series."""

    def __array__(self) -> Any: ...
    def __len__(self) -> int: ...


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


class PydanticModel(Protocol):
    def model_dump(self) -> Mapping[str, Any]: ...


class ListScalar(Protocol):
    """One row of an Arrow list array."""

    @property
    def values(self) -> Array: ...


IdsLike = Sequence[int] | Array | ListScalar
PromptLike = str | IdsLike | Sequence[str | int | np.integer | IdsLike]
"""Text, token ids, or a list that mixes both."""
Texts = Iterable[str] | Array
Records = Sequence[Mapping[str, Any] | Dataclass | PydanticModel]
"""The messages of a chat."""
Tools = Sequence[Mapping[str, Any] | Dataclass | PydanticModel | Callable[..., Any]]
