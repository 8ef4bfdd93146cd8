"""Validation and overriding of the frozen config dataclasses. msgspec enforces the annotations."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, dataclass_transform, get_args, get_origin

import msgspec
import numpy as np
from msgspec import Meta

from endorl.core.errors import UsageError, suggest_closest_name

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(ge=1e-6)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
UnitFloat = Annotated[float, Meta(ge=0, le=1)]
PositiveUnitFloat = Annotated[float, Meta(ge=1e-6, le=1)]
LayerSize = Annotated[int, Meta(ge=1, le=8_192)]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class BaseConfig:
    """Makes each subclass a frozen, keyword-only dataclass that validates its fields."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        validate_fields(self)


def validate_fields(config: Any) -> None:
    """Check each field of the dataclass `config`, and convert it in place to its annotated type.

    Raises:
        UsageError: A value does not have its annotation's type or satisfy its constraints.
    """
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        try:
            converted = msgspec.convert(_normalize_value(value, field.type), field.type)
        except msgspec.ValidationError as error:
            allowed = _describe_type(field.type)
            raise UsageError(f"{field.name} must be {allowed}, not {value!r}.") from error
        object.__setattr__(config, field.name, converted)


def _normalize_value(value: Any, hint: Any) -> Any:
    """Convert the inputs that msgspec rejects: NumPy scalars, paths, and one entry for a tuple."""
    if get_origin(hint) is tuple:
        entries = value if isinstance(value, list | tuple) else [value]
        return [_normalize_value(entry, get_args(hint)[0]) for entry in entries]
    if isinstance(value, Mapping) and isinstance(hint, type) and issubclass(hint, BaseConfig):
        # msgspec would ignore unknown keys.
        return apply_overrides(hint(), value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        raise msgspec.ValidationError("JSON cannot store a value that is not finite.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _describe_type(hint: Any) -> str:
    """Return the values that `hint` allows, as the text after "must be"."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin is Annotated:
        low, high = arguments[1].ge, arguments[1].le
        bounds = f"at least {low}" if high is None else f"between {low} and {high}"
        return f"{bounds}, {_describe_type(arguments[0])}"
    if origin is tuple:
        return f"a list whose entries are {_describe_type(arguments[0])}"
    if type(None) in arguments:
        return _describe_type(arguments[0])
    return "a finite number" if hint is float else f"of type {hint.__name__}"


def config_to_json(config: Any) -> dict[str, Any]:
    """Return `config` as a dict after a JSON round trip, for comparison with stored settings."""
    # Not msgspec, which would encode a set or bytes in `env_kwargs` and restore another type.
    return json.loads(json.dumps(dataclasses.asdict(config), allow_nan=False))


def apply_overrides[Config](config: Config, *layers: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with the overrides in `layers` applied in order.

    A mapping given for a nested config overrides only the fields that it names.

    Raises:
        UsageError: A setting is unknown, or its value is invalid.
    """
    values = dict(vars(config))
    for name, value in (item for layer in layers for item in layer.items()):
        if name not in values:
            raise UsageError(f"There is no setting '{name}'.{_suggest_setting(name, values)}")
        is_nested = dataclasses.is_dataclass(values[name]) and isinstance(value, Mapping)
        values[name] = apply_overrides(values[name], value) if is_nested else value
    return type(config)(**values)


def _suggest_setting(name: str, fields: Mapping[str, Any]) -> str:
    for group, value in fields.items():
        if dataclasses.is_dataclass(value) and name in vars(value):
            return f" It belongs under '{group}'."
    return suggest_closest_name(name, fields)
