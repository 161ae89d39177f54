"""What a distributed strategy or wrapper means for gradients."""

from torch import nn


def ddp_wrappers(model: nn.Module) -> list[nn.parallel.DistributedDataParallel]:
    return [one for one in model.modules() if isinstance(one, nn.parallel.DistributedDataParallel)]


def needs_every_gradient(model: nn.Module) -> bool:
    return any(not one.find_unused_parameters and not one.static_graph for one in ddp_wrappers(model))


def has_static_graph(model: nn.Module) -> bool:
    return any(one.static_graph for one in ddp_wrappers(model))


def hider_of_gradients(model: nn.Module, strategy: object = None) -> str | None:
    """Under these, `.grad` is missing, or a flat shard that does not say what it is part of."""
    kinds = {type(strategy), *map(type, model.modules())}
    names = {base.__name__ for kind in kinds for base in kind.__mro__}
    if names & {"DeepSpeedStrategy", "DeepSpeedEngine"}:
        return "DeepSpeed"
    return "FSDP1" if names & {"FSDPStrategy", "XLAFSDPStrategy", "FullyShardedDataParallel"} else None
