"""Several cards in one process."""

import pytest

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.records.trial import Target

MIB = 1 << 20
WEIGHT = 256 * MIB  # of one Linear(8192, 8192)
START = """
    import os, torch
    from torch import nn
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":0:0"
    layer = lambda: nn.Linear(8192, 8192, bias=False)
"""


@pytest.fixture
def fit(script, runner):
    def run(*parts, gpu="2xt4", **options):
        (trial,) = Where(gpu=gpu, **options).trials(make_target(script(START, *parts)))
        return assess(runner, trial).fit

    return run


def allocated(fit):
    assert fit.verdict == "fits", fit.reason + fit.traceback
    return [each.peak_allocated_bytes for each in fit.cards]


def test_spellings():
    assert find_gpu("T4 x2") == find_gpu("2xt4") == find_gpu("2 x Tesla T4")
    assert (find_gpu("2xt4").count, find_gpu("1xt4"), find_gpu("mi300x").count) == (
        2,
        find_gpu("t4"),
        1,
    )
    with pytest.raises(UsageError, match="cannot hold 0"):
        find_gpu("0xt4")
    with pytest.raises(UsageError, match="4 ranks need as many cards"):
        Where(gpu="2xt4", nproc=4).trials(Target("script", "train.py"))


def test_data_parallel(fit):
    found = fit("""
        model = nn.DataParallel(layer().cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(8, 8192).cuda()).sum().backward()
            optimizer.step()
    """)
    # Weights, momentum, its own gradients, the sum and the other's on their way; on card 1 the
    # gradients alone outlive the copy of the weights, which no backward pass needs.
    assert allocated(found) == pytest.approx([5 * WEIGHT, WEIGHT], abs=2 * MIB)
    assert (found.card, found.batch_size) == (0, 8)


def test_the_fuller_card_decides(fit):
    program = """
        first, rest = layer().to("cuda:0"), nn.Sequential(layer(), layer()).to(1)
        optimizer = torch.optim.Adam([*first.parameters(), *rest.parameters()])
        for _ in range(3):
            optimizer.zero_grad()
            y = rest(first(torch.ones(4, 8192, device="cuda")).to("cuda:1"))
            y.sum().backward()
            optimizer.step()
        print(y.device, torch.cuda.memory_allocated(1) // torch.cuda.memory_allocated(0))
    """
    found = fit(program)
    # Weights, gradients, two moments and foreach's denominator.
    assert allocated(found) == pytest.approx([5 * WEIGHT, 10 * WEIGHT], abs=2 * MIB)
    assert (found.card, found.output) == (1, "cuda:1 2\n")
    small = fit(program, memory="2GiB")
    assert (small.verdict, small.card) == ("oom", 1)


def test_a_checkpoint_goes_back_to_its_cards(fit):
    found = fit("""
        torch.save([torch.ones(4).cuda(1), torch.ones(4).cuda(0)], "both.pt")
        for where in (None, "cuda:1"):
            print(*(each.device for each in torch.load("both.pt", map_location=where)))
    """)
    assert (found.output, found.warnings) == ("cuda:1 cuda:0\ncuda:1 cuda:1\n", [])


def test_a_librarys_kernel_stays_on_the_card_of_its_input(fit):
    found = fit("""
        @torch.library.custom_op("test::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            with torch.cuda.device_of(x):
                y = x.clone()
            return x + y
        print(double(torch.ones(4, device="cuda:1")).device)
    """)
    assert found.output == "cuda:1\n"


def test_a_forgotten_move_fails_as_it_would(fit):
    found = fit("layer().cuda(1)(torch.ones(1, 8192).cuda())")
    assert found.verdict == "unknown" and "at least two devices" in found.reason


def test_device_map_under_trainer(fit):
    pytest.importorskip("transformers")
    found = fit("""
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
        config = LlamaConfig(vocab_size=512, hidden_size=1024, intermediate_size=2048,
                             num_hidden_layers=4, num_attention_heads=8)
        LlamaForCausalLM(config).save_pretrained("base")
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
        options = TrainingArguments("out", per_device_train_batch_size=2, max_steps=2,
                                    report_to=[], save_strategy="no")
        model = LlamaForCausalLM.from_pretrained("base", device_map="auto")
        for index in range(2):
            own = sum(p.nbytes for p in model.parameters() if p.device.index == index)
            assert 0 < own <= torch.cuda.memory_allocated(index) < own + (4 << 20)
            print("own", own)
        Trainer(model, options, train_dataset=data).train()
    """)
    own = [int(line[4:]) for line in found.output.splitlines() if line.startswith("own ")]
    # With gradients and fused AdamW's two moments.
    assert allocated(found) == pytest.approx([4 * size for size in own], rel=0.05)


def test_nvidia_smi_and_hidden_cards(fit):
    found = fit("""
        import subprocess
        x = layer().cuda(1)
        query = "nvidia-smi --query-gpu=name,memory.used --format=csv,noheader"
        print(subprocess.getoutput(query))
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        print(torch.cuda.device_count())
    """)
    assert found.output.splitlines() == ["Tesla T4, 0 MiB", f"Tesla T4, {256 + 141} MiB", "1"]
