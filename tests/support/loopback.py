"""A DDP strategy whose processes meet in a file, talk on the loopback interface only, and never wait for long."""

import datetime
import os
import sys
import uuid

import torch
from lightning.pytorch.strategies import DDPStrategy


class LoopbackDDP(DDPStrategy):
    """Good for one call of a Trainer."""

    def __init__(self, start_method="fork", folder=".", **options):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ["MASTER_PORT"] = "1"  # Never opened. It keeps Lightning from looking for a free one.
        super().__init__(start_method=start_method, **options)
        self.meeting = os.path.abspath(os.path.join(folder, f"meeting-{uuid.uuid4().hex}"))

    def setup_distributed(self):
        self.set_world_ranks()
        torch.distributed.init_process_group(
            "gloo",
            init_method=f"file://{self.meeting}",
            rank=self.global_rank,
            world_size=self.world_size,
            timeout=datetime.timedelta(seconds=120),
        )
