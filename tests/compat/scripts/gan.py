"""A Wasserstein GAN with a gradient penalty, and five steps of the critic to one."""

import torch
from data import Images
from torch import nn
from torchvision.utils import save_image

generator = nn.Sequential(
    nn.ConvTranspose2d(16, 32, 8), nn.BatchNorm2d(32), nn.ReLU(), nn.ConvTranspose2d(32, 3, 4, 4)
).cuda()
critic = nn.Sequential(
    nn.Conv2d(3, 32, 4, 4), nn.InstanceNorm2d(32), nn.LeakyReLU(0.2), nn.Conv2d(32, 1, 8)
).cuda()
generating, judging = (torch.optim.Adam(net.parameters(), 1e-4) for net in (generator, critic))
loader = torch.utils.data.DataLoader(Images(60_000), 32, shuffle=True)
fixed = torch.randn(8, 16, 1, 1, device="cuda")


def penalty(real, fake):
    between = real.lerp(fake, torch.rand(len(real), 1, 1, 1, device="cuda")).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


for epoch in range(200):
    for step, (real, _) in enumerate(loader):
        real, noise = real.cuda(), torch.randn(len(real), 16, 1, 1, device="cuda")
        fake = generator(noise).detach()
        judging.zero_grad()
        (critic(fake).mean() - critic(real).mean() + 10 * penalty(real, fake)).backward()
        judging.step()
        if step % 5 == 0:
            generating.zero_grad()
            (-critic(generator(noise)).mean()).backward()
            generating.step()
    with torch.no_grad():
        save_image(generator(fixed), f"samples_{epoch}.png", normalize=True)
    torch.save(generator.state_dict(), "generator.pt")
