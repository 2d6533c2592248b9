import sys

from jobs import launch

SUM_OF_RANKS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(dist.get_rank(), total.item())
dist.destroy_process_group()
"""


def test_python_ranks_meet_on_the_port_that_the_launcher_holds(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    lines = launch(2, sys.executable, "-c", SUM_OF_RANKS).splitlines()
    assert {"0 3", "1 3"} <= set(lines)
