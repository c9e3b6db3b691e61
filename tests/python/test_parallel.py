import torch
import torch.distributed as dist
from support import error, matrix_of

from nybble.torch import ColumnParallelLinear, Linear, RowParallelLinear


def run_rank(rank, meeting_place):
    dist.init_process_group("gloo", init_method=f"file://{meeting_place}", rank=rank, world_size=2)
    torch.manual_seed(0)
    # 256 is cut between groups, 224 through one, and 201 unevenly too.
    for kind, inner in (("zero_points", 256), ("zero_points", 224), ("act_order", 256), ("subscales", 201)):
        up, down = (
            (matrix_of(kind, n=inner, k=128), torch.randn(inner)),
            (matrix_of(kind, n=128, k=inner), torch.randn(128)),
        )
        whole = torch.nn.Sequential(Linear(*up), torch.nn.Tanh(), Linear(*down))
        sharded = torch.nn.Sequential(ColumnParallelLinear(*up), torch.nn.Tanh(), RowParallelLinear(*down))
        assert sharded[0].shard.out_features == sharded[2].shard.in_features == (inner + rank) // 2
        x = torch.randn(2, 3, 128, requires_grad=True)
        assert error(sharded(x), whole(x)) < 1e-4
        assert error(*(torch.autograd.grad(model(x), x, x)[0] for model in (sharded, whole))) < 1e-4
    dist.destroy_process_group()


def test_two_ranks_agree_with_one(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "meeting",), nprocs=2)
