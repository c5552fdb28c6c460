"""torch.compile under autocast, DDP and FSDP2, in one program so that Inductor starts once."""

PROGRAM = """
    import torch
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    ROWS, WIDTH = 1 << 17, 256

    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).sin().cos().sin().cos()

    def blocks():
        return nn.Sequential(*(Block(WIDTH, WIDTH) for _ in range(3))).cuda()

    def train(model, steps, dtype):
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(steps):
            x = torch.randn(ROWS, WIDTH, device="cuda", dtype=dtype)
            before = torch.cuda.memory_allocated()
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                loss = model(x).sum()
            kept.append(round((torch.cuda.memory_allocated() - before) / x.nbytes))
            loss.backward()
            assert all(weight.grad is not None for weight in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        return set(kept)

    # Eagerly each block keeps its input and four more tensors. Compiled, it keeps one more.
    assert train(blocks(), 1, torch.bfloat16) == {2 + 3 * 4}
    assert train(torch.compile(blocks()), 300, torch.bfloat16) == {2 + 3}

    torch.distributed.init_process_group("nccl")
    wrapped = nn.parallel.DistributedDataParallel(blocks())
    assert train(torch.compile(wrapped), 3, torch.float32) == {2 + 3}

    sharded = blocks()
    for block in sharded:
        block.compile()
        fully_shard(block)
    assert train(fully_shard(sharded), 3, torch.float32) == {2 + 3}
"""


def test_what_is_kept_for_backward_in_every_step(fit, script):
    result = fit(f"--nproc 2 --thorough {script(PROGRAM)}")
    assert (result["verdict"], result["updates"]) == ("fits", 307), result["traceback"]
    assert result["complete"], result["incomplete_reasons"]
