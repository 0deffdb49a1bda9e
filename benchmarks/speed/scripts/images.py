"""A convolutional network that tells the direction of stripes, from a Dataset of byte images."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Stripes(Dataset):
    def __init__(self, count, seed):
        rng = np.random.default_rng(seed)
        self.labels = rng.integers(0, 6, count)
        angles, (y, x) = self.labels[:, None, None] * np.pi / 6, np.mgrid[:28, :28]
        waves = np.sin(x * np.cos(angles) + y * np.sin(angles) + rng.uniform(0, 7, (count, 1, 1)))
        self.images = (128 + 20 * waves + rng.uniform(-100, 100, waves.shape)).astype(np.uint8)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        image = torch.from_numpy(self.images[i]).unsqueeze(0).float() / 255
        return (image - 0.5) / 0.25, int(self.labels[i])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.hidden, self.last = nn.Linear(32 * 7 * 7, 64), nn.Linear(64, 6)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x)), 2)
        x = F.max_pool2d(F.relu(self.second(x)), 2)
        return self.last(F.relu(self.hidden(x.flatten(1))))


torch.manual_seed(0)
training, test = DataLoader(Stripes(8000, 0), 64, shuffle=True), DataLoader(Stripes(1000, 1), 250)
model = Network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

for epoch in range(8):
    for x, y in training:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        right = sum((model(x).max(1)[1] == y).sum().item() for x, y in test)
    print(epoch, loss.item(), right / 1000)

assert right > 900
