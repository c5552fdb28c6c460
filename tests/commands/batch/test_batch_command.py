"""The real commands, and the call from inside a script."""

import json
import subprocess
import sys

from command import trainprobe

SCRIPT = """
    import torch
    BATCH = 4096
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Linear(4, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.ones(BATCH, 4, device=device)).sum().backward()
        torch.ones(BATCH, 2**{}, device=device)
        optimizer.step()
"""


def test_several_gpus_give_one_table(script, tmp_path):
    name = script(SCRIPT.format(26))
    run = trainprobe("batch", "--gpu", "t4,l4", "--set", "BATCH={batch}", name, cwd=tmp_path)
    t4, l4 = run.json["results"]
    assert (run.status, run.json["command"], t4["limited_by"]) == (0, "batch", "memory")
    assert 50 < t4["batch_size"] < 58 < l4["batch_size"] < 88  # a sample takes 256 MiB
    assert f"t4 (simulated) memory {t4['batch_size']}" in run.text
    assert f"Largest size on t4: {t4['batch_size']}" in run.stderr  # before the other is known
    assert f"python train.py # with BATCH = {l4['batch_size']}" in run.text


def test_the_verdict_comes_first_and_advice_can_be_skipped(script, tmp_path):
    name = script(SCRIPT.format(20))
    run = trainprobe("fit", "--gpu", "t4", name, cwd=tmp_path)
    assert run.status == 1 and run.text.index("OOM on t4") < run.text.index("Set BATCH = 2048")
    assert run.json["results"][0]["remedies"][0]["name"] == "smaller-batch"
    run = trainprobe("fit", "--gpu", "t4", "--no-advice", name, cwd=tmp_path)
    assert run.status == 1 and run.json["results"][0]["remedies"] == []


def test_a_real_search_survives_its_overruns(script, tmp_path):
    # Memory jumps at 12, so no curve can keep the search from going over.
    name = script(SCRIPT.replace("2**{}", "2**20 if BATCH < 12 else 2**26"))
    where = ("--device", "cpu", "--memory", "2GiB", "--multiple-of", "4", "--max", "16")
    run = trainprobe("batch", *where, "--set", "BATCH={batch}", name, cwd=tmp_path)
    (answer,) = run.json["results"]
    assert (run.status, answer["batch_size"], answer["basis"]) == (0, 8, "measured")
    assert {"size": 12, "verdict": "oom"}.items() <= answer["trials"][-1].items()
    assert answer["capacity_bytes"] == 2**31 and "95%" in answer["assumptions"][-1]


def test_called_from_a_script_it_changes_nothing(script, tmp_path):
    name = script("""
        import json, random, torch, trainprobe
        from torch import nn
        with open("runs", "a") as file:
            file.write("x")

        class Detector(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.BatchNorm2d(3)

            def forward(self, images, targets=None):
                features = self.norm(images if targets is None else torch.stack(images))
                if targets is None:
                    return features
                overlaps = features.new_ones(len(targets[0]["boxes"]), 2**20)
                return {"overlap": features.sum() * overlaps.sum()}

        def state():
            tensors = [*model.state_dict().values(), model.norm.weight.grad, torch.get_rng_state()]
            return [t.tolist() for t in tensors], random.getstate(), model.training

        model = Detector()
        model(torch.randn(2, 3, 4, 4)).sum().backward()
        model.eval()
        side, before = 2048, state()
        job = trainprobe.Job(lambda: model, lambda n: torch.ones(n, 3, side // 64, 8), samples=10)
        results = [
            trainprobe.batch(model, input_shape=(3, side, side), precision="fp16", gpu="t4"),
            trainprobe.batch(job, gpu="t4"),
            trainprobe.batch(model, input_shape=(3, 8, 8), objects=500, max=2, gpu="t4"),
        ]
        assert state() == before
        found = [(r.batch_size, r.results[0]) for r in results]
        print(json.dumps([(n, each.limited_by, each.peak_allocated_bytes) for n, each in found]))
    """)
    done = subprocess.run([sys.executable, name], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    module, job, detector = json.loads(done.stdout)
    assert module[1] == "memory" and 30 < module[0] < 300
    assert job[:2] == [10, "dataset"]
    assert detector[:2] == [2, "max"] and 500 <= detector[2] // 2**22 < 510
    assert (tmp_path / "runs").read_text() == "x"
