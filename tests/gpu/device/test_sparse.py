import pytest
import torch
from torch import nn


def trained(device, layer, optimizer):
    torch.manual_seed(0)
    table = layer(50, 4, sparse=True).to(device)
    steps = optimizer(list(table.parameters()))
    for _ in range(3):
        steps.zero_grad()
        for _ in range(2):
            table(torch.randint(50, (8, 3)).to(device)).square().sum().backward()
        steps.step()
    return table.weight.detach().cpu()


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.SparseAdam, torch.optim.Adagrad, lambda p: torch.optim.SGD(p, 0.01, 0.9)],
)
def test_sparse_gradients_train_as_on_the_cpu(use, layer, optimizer):
    use(values="real")
    torch.testing.assert_close(trained("cuda", layer, optimizer), trained("cpu", layer, optimizer))


def test_a_sparse_gradient_takes_only_its_rows():
    table = nn.Embedding(1_000_000, 64, sparse=True, device="cuda")
    before = torch.cuda.memory_allocated()
    table(torch.arange(1024, device="cuda")).sum().backward()
    assert table.weight.grad.is_sparse and table.weight.grad.is_cuda
    assert torch.cuda.max_memory_allocated() - before < 4 * 1024 * 64 * 4


def test_a_scaler_unscales_sparse_gradients():
    table = nn.Embedding(50, 4, sparse=True, device="cuda")
    optimizer, scaler = torch.optim.SparseAdam(list(table.parameters())), torch.amp.GradScaler()
    scaler.scale(table(torch.arange(8, device="cuda")).sum()).backward()
    scaler.step(optimizer)
    assert optimizer.state[table.weight]["step"] == 1


@pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm, torch.matmul])
def test_graph_convolution(use, product):
    use(values="real")
    edges, features = (torch.rand(9, 7) > 0.6) * torch.rand(9, 7), torch.randn(7, 3)
    direct = torch.sparse_coo_tensor(edges.nonzero().T, edges[edges > 0], (9, 7), device="cuda")
    parts = torch.sparse_coo_tensor(edges.nonzero().T.cuda(), edges[edges > 0].cuda(), (9, 7))
    for sparse in (edges.to_sparse().cuda(), edges.cuda().to_sparse(), direct, parts):
        x = features.cuda().requires_grad_()
        y = product(sparse, x)
        y.sum().backward()
        torch.testing.assert_close(y.detach().cpu(), edges @ features)
        torch.testing.assert_close(x.grad.cpu(), edges.T @ torch.ones(9, 3))
        torch.testing.assert_close(sparse.cpu().to_dense(), sparse.to_dense().cpu())
