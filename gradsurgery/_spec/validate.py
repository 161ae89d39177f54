"""From resolved values to rules, with pydantic's findings put into the file's own terms."""

import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from gradsurgery._errors import suggest
from gradsurgery._rules import KINDS
from gradsurgery._rules.base import SITES, Place, Rule
from gradsurgery._rules.fields import Keys, shown
from gradsurgery._rules.references import Imports
from gradsurgery._rules.schedule import BRANCH
from gradsurgery._spec.document import Document, Path, Unquoted
from gradsurgery._spec.interpolate import FAILED

K = TypeVar("K", bound=Keys)


def keys_of(form: type[Keys]) -> list[str]:
    return [field.alias or name for name, field in form.model_fields.items()]


def validated(form: type[K], values: Any, path: Path, document: Document, imports: Imports | None = None) -> K | None:
    try:
        return form.model_validate(values, context=imports)
    except ValidationError as error:
        for finding in error.errors(include_url=False):
            keys = tuple(key for key in finding["loc"] if not str(key).startswith(BRANCH))
            if finding["input"] is not FAILED and not document.is_full:
                document.report((*path, *keys), _in_words(form, keys, finding))
        return None


def rule_from(values: Any, path: Path, document: Document, allowed: tuple[str, ...]) -> Rule | Place | None:
    """The rule or, if it has problems, its place, so that the same error can report on its patterns."""
    if not isinstance(values, dict):
        if values is not FAILED:
            document.report(
                path, f"a rule is a block of keys, not {shown(values)}. Indent `kind` and the rest below it."
            )
        return None
    values = {key: value for key, value in values.items() if value is not None or key not in _MAY_BE_NULL}
    enabled = _guessed(values.get("enabled", True)) not in (False, "false", "False")
    before = len(document.problems)
    kind = _kind(values, path, document)
    if kind is not None:
        values["kind"] = kind
        if "args" in values:
            values["args"] = _guessed(values["args"])
        given = [key for key, value in values.items() if value is not None]
        unknown = [str(key) for key in values if key not in keys_of(KINDS[kind])]
        # A misspelt key is reported once, and not again as the key that is missing.
        meant = [key for key in keys_of(KINDS[kind]) if key not in given and suggest(key, unknown, otherwise="")]
        misfits = list(KINDS[kind].check_keys(given))
        if misfits and meant and not list(KINDS[kind].check_keys([*given, *meant[:1]])):
            misfits = []
        rule = validated(KINDS[kind], values, path, document, Imports(allowed, enabled))
        for misfit in misfits or (rule.check() if rule else ()):
            document.report((*path, *misfit.path), str(misfit))
        if rule is not None and len(document.problems) == before:
            return rule
    place = {key: values[key] for key in (*SITES, "exclude", "type") if key in values and enabled}
    return validated(Place, place, path, Document(""))


_MAY_BE_NULL = ("from_step", "until_step", "exclude", "args", "parameters", *SITES)


def _kind(values: dict[Any, Any], path: Path, document: Document) -> str | None:
    kind = values.get("kind")
    if isinstance(kind, str) and kind.strip().lower() in KINDS:
        return kind.strip().lower()
    if kind is None:
        document.report(path, f"it has no 'kind'. {suggest('', KINDS)}")
    elif kind is not FAILED:
        document.report((*path, "kind"), f"unknown kind {shown(kind)}. {suggest(kind, KINDS)}")
    every_key = sorted({key for form in KINDS.values() for key in keys_of(form)})
    for key in values:
        if key not in every_key and not document.is_full:
            document.report((*path, key), unknown_key(key, every_key))
    return None


def _guessed(value: Any) -> Any:
    if type(value) is dict:
        return {key: _guessed(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_guessed, value))
    return value.guessed() if isinstance(value, Unquoted) else value


def unknown_key(key: Any, known: list[str]) -> str:
    if str(key).isdigit():
        return f"unknown key {str(key)!r}. If it is the end of a number with a comma, write that with a point."
    return f"unknown key {shown(key)}. {suggest(str(key).lower(), known)}"


def _in_words(form: type[Keys], keys: Path, finding: Any) -> str:
    name, given = repr(".".join(key for key in keys if isinstance(key, str))), shown(finding["input"])
    match finding["type"]:
        case "extra_forbidden" | "invalid_key":
            return unknown_key(keys[-1], _known_keys(form, keys[:-1]))
        case "missing":
            return f"the key {name} is missing. Add it."
        case "value_error":
            return f"{name} {finding['ctx']['error']}"
        case "literal_error":
            return f"{name} cannot be {given}. Choose {finding['ctx']['expected']}."
        case "bool_parsing" | "bool_type":
            return f"{name} must be true or false, not {given}."
        case "model_type" | "dict_type":
            return (
                f"{name} must be a block of keys, not {given}." if keys else f"expected a block of keys, not {given}."
            )
        case "tuple_type":
            return f"{name} must be a list like [3, 7], not {given}."
    return f"{name} cannot be {given}: {finding['msg']}."


def _known_keys(form: type[Keys], keys: Path) -> list[str]:
    for key in keys:
        field = next(field for name, field in form.model_fields.items() if key == (field.alias or name))
        form = next(_forms_in(field.annotation), form)
    return keys_of(form)


def _forms_in(annotation: Any) -> Iterator[type[Keys]]:
    for inner in typing.get_args(annotation):
        yield from _forms_in(inner)
    if not typing.get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, Keys):
        yield annotation
