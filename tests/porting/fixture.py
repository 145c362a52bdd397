"""Writes the fixture of a format's ported layers, with PyTorch's own outputs beside them."""

import torch
from torch import nn

import layerseq as ls
from layerseq.checkpoint.file import FORMAT
from tests.checkpoint.zoo import FIXTURES


class OwnForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(1, 4, 1, 1))
        self.layers = nn.Sequential(nn.ReflectionPad2d(1), nn.Upsample(scale_factor=2), nn.PixelShuffle(2))

    def forward(self, x):
        first, second = (x * self.gain).chunk(2, 1)
        x = self.layers(torch.cat([first.abs(), second.clamp(-1, 1)], 1) / x.size(2))
        return nn.functional.normalize(x[:, 0].view(len(x), 4, -1).max(2)[0])


def chain():
    return nn.Sequential(
        *(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.MaxPool2d(2), nn.PReLU()),
        *(nn.ConvTranspose2d(4, 4, 2, 2), nn.GroupNorm(2, 4), nn.Dropout2d(), nn.InstanceNorm2d(4)),
        *(nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.LayerNorm(16), nn.Hardtanh()),
        *(nn.Linear(16, 6), nn.RMSNorm(6), nn.Softplus(), nn.Unflatten(1, (2, 3)), nn.Softmax(2)),
    )


if __name__ == "__main__":
    path = FIXTURES / f"format-{FORMAT}-ports.safetensors"
    assert not path.exists(), "The fixtures of a format are written once."
    torch.manual_seed(0)
    x = torch.randn(2, 4, 6, 6)
    modules = [chain().eval(), OwnForward().eval()] if FORMAT > 3 else [chain().eval()]
    ls.save(path, [(ls.from_torch(module, x), x.numpy(), module(x).detach().numpy()) for module in modules])
