"""One file per kind of rule: its keys, its checks and its effect."""

from gradsurgery._rules.base import Rule
from gradsurgery._rules.clip import Clip
from gradsurgery._rules.combine import Combine
from gradsurgery._rules.freeze import Freeze
from gradsurgery._rules.function import SwapFunction
from gradsurgery._rules.replace_saved import ReplaceSaved
from gradsurgery._rules.scale import Scale
from gradsurgery._rules.scale_update import ScaleUpdate
from gradsurgery._rules.transfer import Transfer
from gradsurgery._rules.transform import Transform

KINDS: dict[str, type[Rule]] = {
    "scale": Scale,
    "transfer": Transfer,
    "replace_saved": ReplaceSaved,
    "function": SwapFunction,
    "clip": Clip,
    "scale_update": ScaleUpdate,
    "freeze": Freeze,
    "transform": Transform,
    "combine": Combine,
}
