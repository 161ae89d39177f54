"""The kinds of value that keys hold. A file's scalars arrive as the text that was typed."""

import math
import numbers
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, WithJsonSchema

_YAML_SPECIALS = {".nan": math.nan, ".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf}
_PERCENT = re.compile(r"(\d+\.?\d*|\.\d+) ?%")


class Keys(BaseModel):
    """A block of a rule file."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


def shown(value: Any) -> str:
    if isinstance(value, (dict, list)):
        return "a list" if isinstance(value, list) else "a block of keys"
    text = "nothing" if value is None else repr(str(value) if isinstance(value, str) else value)
    return text if len(text) < 60 else f"{text[:57]}..."


def _any_number(value: Any) -> float:
    try:
        if isinstance(value, str):
            text = value.strip().replace("\N{MINUS SIGN}", "-")
            return _YAML_SPECIALS[text.lower()] if text.lower() in _YAML_SPECIALS else float(text)
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return float(value)
    except (ValueError, OverflowError):
        if isinstance(value, str) and re.fullmatch(r"[-+]?\d*,\d+", value.strip()):
            raise ValueError(
                f"must be a number, but {shown(value)} has a comma. Write decimals with a point, and no separators."
            ) from None
    raise ValueError(f"must be a number, not {shown(value)}. Write one like 0.5 or 1e-3.")


def _number(value: Any) -> float:
    number = _any_number(value)
    if not math.isfinite(number):
        raise ValueError(f"must be a finite number, not {shown(value)}. Write one like 0.5 or 1e-3.")
    return number


def _bound(value: Any) -> float:
    number = _any_number(value)
    return number if math.isinf(number) else _number(value)


def _positive(value: Any) -> float:
    number = _number(value)
    if number <= 0:
        raise ValueError(f"must be positive, not {shown(value)}. To switch a rule off, set `enabled: false`.")
    return number


def _not_negative(value: Any) -> float:
    number = _number(value)
    if number < 0:
        raise ValueError(f"must be 0 or more, not {shown(value)}.")
    return number


def _decay(value: Any) -> float:
    number = _number(value)
    if not 0 <= number <= 1:
        raise ValueError(f"must lie between 0 and 1, not {shown(value)}.")
    return number


def _integer(value: Any) -> int:
    number = _number(value)
    if not number.is_integer() or abs(number) > 2**53:
        raise ValueError(f"must be a whole number, not {shown(value)}.")
    return int(number)


def _steps(value: Any) -> int | str:
    if isinstance(value, str) and value.strip().endswith("%"):
        match = _PERCENT.fullmatch(value.strip())
        if match is None or not math.isfinite(float(match[1])):
            raise ValueError(f"must be a percentage like 25% or 2.5%, not {shown(value)}.")
        return f"{match[1]}%"
    number = _number(value)
    if number < 0 or not number.is_integer():
        raise ValueError(f"must be a count of steps like 1000, or a percentage like 25%, not {shown(value)}.")
    return int(number)


def name(value: Any) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str) or not value.strip():
        hint = " Put it in quotes." if isinstance(value, (bool, float)) else ""
        raise ValueError(f"must be a name, not {shown(value)}.{hint}")
    return str(value).strip()


def _names(value: Any) -> tuple[str, ...]:
    return tuple(map(name, value)) if isinstance(value, (list, tuple)) else (name(value),)


def _some_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, (list, tuple)) and not value:
        raise ValueError("is an empty list. Give at least one name.")
    return _names(value)


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


_INTERPOLATION = {"type": "string", "pattern": r"\$\{"}
_NAME = {"type": ["string", "integer"]}
_NAMES = WithJsonSchema({"anyOf": [_NAME, {"type": "array", "items": _NAME}]})


def _or_interpolation(*schemas: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [*schemas, _INTERPOLATION]})


Number = Annotated[float, BeforeValidator(_number), _or_interpolation({"type": "number"})]
Bound = Annotated[float, BeforeValidator(_bound), _or_interpolation({"type": "number"})]
Positive = Annotated[float, BeforeValidator(_positive), _or_interpolation({"type": "number", "exclusiveMinimum": 0})]
NotNegative = Annotated[float, BeforeValidator(_not_negative)]
Decay = Annotated[float, BeforeValidator(_decay)]
Integer = Annotated[int, BeforeValidator(_integer), _or_interpolation({"type": "integer"})]
Flag = Annotated[bool, _or_interpolation({"type": "boolean"})]
StepCount = Annotated[
    int | str,
    BeforeValidator(_steps),
    _or_interpolation({"type": "integer", "minimum": 0}, {"type": "string", "pattern": f"^{_PERCENT.pattern}$"}),
]
Name = Annotated[str, BeforeValidator(name), WithJsonSchema(_NAME)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names), _NAMES]
SomeNames = Annotated[tuple[str, ...], BeforeValidator(_some_names), _NAMES]
AnyCase = BeforeValidator(_lower_case)
