"""Fails when torch changes a private name that `_torch/versions.py` uses."""

from torch.multiprocessing.reductions import StorageWeakRef

from gradsurgery._torch.versions import base_of, keeping_version, version, version_watcher
from tests.torch.support import activation


def test_a_watcher_follows_the_version_and_holds_no_memory():
    x = activation()
    watcher, memory = version_watcher(x), StorageWeakRef(x.untyped_storage())
    x[1:].mul_(2)
    with keeping_version(x):
        x.add_(1)
    assert base_of(x[1:]) is x
    del x
    assert (version(watcher), memory.expired()) == (1, True)
