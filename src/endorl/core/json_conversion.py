"""Conversion of dataclasses to and from their stored JSON, by their annotations."""

import dataclasses
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def dataclass_to_json(instance: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `instance`, as types that `json.dumps` accepts."""
    return msgspec.to_builtins(instance, enc_hook=np.generic.item)


def dataclass_from_json[Instance: DataclassInstance](
    cls: type[Instance], fields: dict[str, Any]
) -> Instance:
    """Return the instance of the dataclass `cls` whose stored JSON is `fields`.

    Raises:
        ValueError: A value does not match its annotation, or a field of `cls` is missing, even if
            it has a default.
    """
    if missing_names := {field.name for field in dataclasses.fields(cls)}.difference(fields):
        raise ValueError(f"{cls.__name__} lacks the fields {sorted(missing_names)}.")
    return msgspec.convert(fields, cls)
