"""Parts of torch that ordinary programs use around their training loop."""

import pytest

CONVOLUTIONAL = """
layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(True), nn.Conv2d(64, 8, 3)
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.Adam(model.parameters())
x = torch.randn(2, 3, 64, 64, device="cuda")
"""
SMALL = """
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)).cuda()
optimizer = torch.optim.Adam(model.parameters())
x = torch.randn(2, 8, device="cuda")
"""
RECURRENT = """
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 8)
    def forward(self, x):
        return self.rnn(x + torch.ones(8, device=x.device))[0]

model = Tagger().cuda()
optimizer = torch.optim.Adam(model.parameters())
x = torch.randn(5, 2, 8, device="cuda")
"""
TRAINED = "step(x)\nmodel.eval()\n"


@pytest.mark.parametrize("model", [CONVOLUTIONAL, SMALL, RECURRENT], ids=["conv", "small", "rnn"])
def test_tracing_and_exporting_after_training(model, program):
    exports = """
torch.jit.trace(model, x, check_trace=True).save("traced.pt")
assert torch.jit.load("traced.pt")(x).shape == model(x).shape
torch.jit.trace_module(model, {"forward": x})(x)
exported = torch.export.export(model, (x,))
torch.export.save(exported, "model.pt2")
assert exported.module()(x).is_cuda
"""
    fit = program(model + TRAINED + exports)
    assert fit.verdict == "fits", fit.reason


def test_onnx_by_torchscript(program):
    pytest.importorskip("onnx")
    fit = program(CONVOLUTIONAL + TRAINED + 'torch.onnx.export(model, x, "m.onnx", dynamo=False)')
    assert fit.verdict == "fits", fit.reason


@pytest.mark.parametrize("rows", [1, 40_000])
def test_distributions_accept_guessed_parameters(rows, program):
    fit = program(f"""
        from torch import distributions as D
        for make in (
            lambda y: D.Categorical(y.softmax(-1)),
            lambda y: D.OneHotCategorical(logits=y),
            lambda y: D.Multinomial(3, logits=y),
            lambda y: D.Normal(y, y.relu()),
            lambda y: D.Beta(y.exp(), y.exp()),
            lambda y: D.Dirichlet(y.exp()),
            lambda y: D.MultivariateNormal(y[0], y.T @ y),
        ):
            policy = make(model(batch({rows})))
            optimizer.zero_grad()
            policy.log_prob(policy.sample()).mean().backward()
            optimizer.step()
        torch.multinomial(model(batch({rows})).softmax(-1), 2).tolist()
    """)
    assert fit.verdict == "fits", fit.reason


def test_a_parameter_that_is_known_to_be_invalid_still_raises(program):
    fit = program('torch.distributions.Normal(batch(1), -torch.ones(1, device="cuda"))')
    assert fit.verdict == "unknown" and "ValueError" in fit.reason


@pytest.mark.parametrize("gpu", ["t4", "a100-40gb"])
def test_jagged_tensors_through_attention_and_backward(gpu, program):
    body = """
        rows = [torch.randn(n, 1024) for n in (3, 8000)]
        x = torch.nested.nested_tensor(rows, layout=torch.jagged, device="cuda")
        with torch.autocast("cuda"):
            q = model(x).unflatten(-1, (16, 64)).transpose(1, 2)
            y = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        y.transpose(1, 2).values().sum().backward()
        optimizer.step()
    """
    fit = program(body, gpu=gpu)
    assert fit.verdict == "fits", fit.reason
    assert 150 << 20 < fit.peak_allocated_bytes < 400 << 20  # the scores would take 2 GiB


@pytest.mark.parametrize(
    "make", ['nested_tensor(rows, device="cuda")', "nested_tensor(rows).cuda()"]
)
def test_strided_nested_tensors_are_refused_in_our_words(make, program):
    fit = program(f"rows = [torch.randn(n, 1024) for n in (3, 5)]\nmodel(torch.nested.{make})")
    assert fit.verdict == "unknown"
    assert fit.reason.startswith("It cannot be simulated") and "nested" in fit.reason


def test_a_huge_sparse_mask_is_not_taken_for_a_full_one(program):
    fit = program("""
        edges = (torch.rand(8192, 8192, device="cuda") < 0.001).nonzero()
        step(batch(8192)[edges[:, 0]])
    """)
    assert fit.verdict == "fits", fit.reason
