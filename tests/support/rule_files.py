"""Rule files from text, and what loading them gives."""

from pathlib import Path

import pytest

from gradsurgery import RuleError, explain
from gradsurgery._spec.load import load, source_of
from gradsurgery._spec.record import recorded

FIXTURES = Path(__file__).parent.parent / "fixtures"


def saved(content):
    """Text and bytes go into rules.yaml. Anything else is a source of rules already."""
    if not isinstance(content, (str, bytes)):
        return content
    Path("rules.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return "rules.yaml"


def spec_from(content, allowed=()):
    spec = load(source_of(saved(content)), allowed)
    spec.document.raise_problems()
    return spec


def loaded(content, allowed=()):
    return recorded(spec_from(content, allowed))


def problems(content, model=None, allowed=()):
    """The lines of the one RuleError."""
    with pytest.raises(RuleError) as caught:
        spec_from(content, allowed) if model is None else explain(model, saved(content), allow_imports=allowed)
    return str(caught.value).splitlines()


def rule_file(*lines, kind="scale"):
    """A file with the rule `r`, whose given lines start at line 4."""
    return f"rules:\n  r:\n    kind: {kind}\n" + "".join(f"    {line}\n" for line in lines)
