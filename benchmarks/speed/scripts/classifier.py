"""A tabular classifier, with a loader, a scheduler and validation after each epoch."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
features = torch.randn(12_000, 40)
labels = (torch.tanh(features @ torch.randn(40, 20) / 6) @ torch.randn(20, 5)).argmax(1)
training, validation = random_split(TensorDataset(features, labels), [10_000, 2_000])

model = nn.Sequential(
    nn.Linear(40, 128),
    nn.BatchNorm1d(128),
    nn.ReLU(),
    nn.Dropout(0.1),
    nn.Linear(128, 64),
    nn.ReLU(),
    nn.Linear(64, 5),
)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)

for epoch in range(30):
    model.train()
    total = 0.0
    for x, y in DataLoader(training, batch_size=64, shuffle=True):
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(x)
    scheduler.step()

    model.eval()
    right = 0
    with torch.no_grad():
        for x, y in DataLoader(validation, batch_size=256):
            right += (model(x).argmax(1) == y).sum().item()
    print(epoch, total / len(training), right / len(validation))

assert right / len(validation) > 0.75
