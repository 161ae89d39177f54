"""Rules as plain data, for histories and checkpoints."""

import numbers
from collections.abc import Mapping
from typing import Any

from gradsurgery._errors import listed
from gradsurgery._rules.fields import Keys
from gradsurgery._rules.references import Reference
from gradsurgery._spec.load import Spec

UNRECORDED = "!unrecorded "  # Starts what stands for an object in `args`, which a replay cannot rebuild.


def recorded(spec: Spec) -> dict[str, Any]:
    """The resolved rules and `log:` in the form of the file, with only the keys that were given."""
    config: dict[str, Any] = {"rules": {name: plain(rule) for name, rule in spec.rules.items()}}
    return config | ({"log": plain(spec.log)} if spec.log.model_fields_set else {})


def that_change_values(config: dict[str, Any]) -> dict[str, Any]:
    """Judged by their keys, since a checkpoint's rules may name objects that cannot be imported."""
    rules = {name: keys for name, keys in config["rules"].items() if keys.get("enabled", True)}
    functions = {name: keys for name, keys in rules.items() if keys["kind"] == "function"}
    scales = {name: keys | {"factor": None} for name, keys in rules.items() if keys.get("forward_factor") is not None}
    return {"rules": functions | scales}


def difference(before: dict[str, Any], after: dict[str, Any]) -> str:
    """What changed between two recorded forms, in words. Empty if nothing did."""
    old, new = before["rules"], after["rules"]
    names = {
        "added": [name for name in new if name not in old],
        "changed": [name for name in new if name in old and old[name] != new[name]],
        "removed": [name for name in old if name not in new],
    }
    parts = [f"{verb} {listed(found)}" for verb, found in names.items() if found]
    if [name for name in old if name in new] != [name for name in new if name in old]:
        parts.append("changed the order of the rules")
    return "; ".join(parts + (["changed `log`"] if before.get("log") != after.get("log") else []))


def plain(value: Any) -> Any:
    if isinstance(value, Keys):
        fields = type(value).model_fields
        order = sorted((name for name in fields if name in value.model_fields_set), key=lambda name: name != "kind")
        return {fields[name].alias or name: _unwrapped(getattr(value, name)) for name in order}
    if isinstance(value, Mapping):
        return {
            str(key) if isinstance(key, str) else f"{UNRECORDED}{key!r}": plain(item) for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, (str, Reference)):
        return str(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return f"{UNRECORDED}{type(value).__name__}"


def _unwrapped(value: Any) -> Any:
    """A list of one name reads better as that name."""
    return plain(value[0] if isinstance(value, tuple) and len(value) == 1 and isinstance(value[0], str) else value)
