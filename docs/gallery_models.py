"""The gallery's real models. Each function runs one forwards and backwards, and gives its loss."""

import math

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width)
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        B, T, C = x.shape
        q = self.query(x).view(B, T, self.heads, -1).transpose(1, 2)
        k = self.key(x).view(B, T, self.heads, -1).transpose(1, 2)
        v = self.value(x).view(B, T, self.heads, -1).transpose(1, 2)
        scores = q @ k.transpose(-2, -1) / math.sqrt(C // self.heads)
        future = tg.ones(T, T).triu(1).bool()
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).reshape(B, T, C))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.norm2, self.mlp = nn.LayerNorm(width), nn.MLP([width, 4 * width, width], "gelu")

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary=50, length=6, width=16, heads=2, blocks=4):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(blocks))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens):
        positions = tg.arange(tokens.shape[1])
        x = self.words(tokens) + self.places(positions)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def gpt():
    tokens, targets = tg.randint(0, 50, (2, 6)), tg.randint(0, 50, (2, 6))
    logits = GPT()(tokens)
    loss = F.cross_entropy(logits.view(-1, 50), targets.view(-1))
    loss.backward()
    return loss


def pinn():
    """Burgers' equation."""
    net = nn.MLP([2, 20, 20, 20, 20, 1], "tanh")
    x, t = tg.rand(64, 1, requires_grad=True), tg.rand(64, 1, requires_grad=True)
    u = net(tg.cat([x, t], 1))
    u_t = tg.autograd.grad(u.sum(), t, create_graph=True)[0]
    u_x = tg.autograd.grad(u.sum(), x, create_graph=True)[0]
    u_xx = tg.autograd.grad(u_x.sum(), x, create_graph=True)[0]
    residual = u_t + u * u_x - 0.003 * u_xx
    loss = residual.square().mean()
    loss.backward()
    return loss


def rk4():
    """Fitting the rates of a model of predators and prey."""
    rates = tg.tensor([1.1, 0.4, 0.4, 0.1], requires_grad=True)
    y, h, observed = tg.tensor([10.0, 5.0], requires_grad=True), 0.05, tg.tensor([1.5, 3.0])

    def f(y):
        prey, predators = y[0], y[1]
        growth = prey * (rates[0] - rates[1] * predators)
        decline = predators * (rates[3] * prey - rates[2])
        return tg.stack([growth, decline])

    for _ in range(50):
        k1 = f(y)
        k2 = f(y + h / 2 * k1)
        k3 = f(y + h / 2 * k2)
        k4 = f(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    loss = F.mse_loss(y, observed)
    loss.backward()
    return loss


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU())
        self.mean, self.log_variance = nn.Linear(32, 4), nn.Linear(32, 4)
        self.decoder = nn.MLP([4, 32, 64])

    def forward(self, x):
        h = self.encoder(x)
        mu, logvar = self.mean(h), self.log_variance(h)
        noise = tg.randn_like(mu)
        z = mu + noise * (0.5 * logvar).exp()
        return self.decoder(z), mu, logvar


def vae():
    x = tg.rand(16, 64)
    logits, mu, logvar = VAE()(x)
    reconstruction = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    kl = -0.5 * (1 + logvar - mu**2 - logvar.exp()).sum()
    loss = reconstruction + kl
    loss.backward()
    return loss


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 16)
        self.lstm = nn.LSTM(16, 16, num_layers=2, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        states, _ = self.lstm(self.project(x))
        return self.head(states[:, -1])


def lstm():
    x, y = tg.randn(8, 30, 3), tg.randn(8, 1)
    loss = F.mse_loss(Forecaster()(x), y)
    loss.backward()
    return loss


class Coupling(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.MLP([1, 16, 1], "tanh"), nn.MLP([1, 16, 1], "tanh")

    def forward(self, x):
        kept, moved = x[:, :1], x[:, 1:]
        s = self.scale(kept)
        return tg.cat([moved * s.exp() + self.shift(kept), kept], 1), s.sum(1)


class RealNVP(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(tg.zeros(2))
        self.layers = nn.ModuleList(Coupling() for _ in range(8))

    def forward(self, x):
        z, log_det = x * self.scale.exp(), self.scale.sum().expand(len(x))
        for layer in self.layers:
            z, change = layer(z)
            log_det = log_det + change
        return z, log_det


def flow():
    z, log_det = RealNVP()(tg.randn(32, 2))
    loss = (0.5 * z.square().sum(1) - log_det).mean()
    loss.backward()
    return loss


MODELS = gpt, pinn, rk4, vae, lstm, flow
