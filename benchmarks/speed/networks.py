"""The networks that are not MLPs, written once for this library and PyTorch.

Each builder returns the layers and ``forward(x)``. ``jax_networks.py`` has the same in JAX.
"""

import itertools

import tinygrad_mlp as tg


def conv(work, library):
    nn, layers, (*channels, classes) = library.nn, [], work.sizes
    for before, after in itertools.pairwise(channels):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    side = work.length >> len(channels) - 1
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels[-1] * side * side, classes))
    return {"model": model}, model


def transformer(work, library):
    nn, (words, width, hidden, _) = library.nn, work.sizes
    embed, head = nn.Embedding(words, width), nn.Linear(width, work.sizes[-1])
    blocks = [
        nn.TransformerEncoderLayer(width, work.heads, hidden, dropout=0.0, batch_first=True)
        for _ in range(work.depth)
    ]
    blocks = nn.Sequential(*blocks)
    return dict(embed=embed, blocks=blocks, head=head), lambda x: head(blocks(embed(x)).mean(1))


def lstm(work, library):
    nn = library.nn
    cell, head = nn.LSTM(*work.sizes[:2], batch_first=True), nn.Linear(*work.sizes[1:])
    return dict(cell=cell, head=head), lambda x: head(cell(x)[0][:, -1])


def lstm_loop(work, library):
    layers, linear = lstm(work, library)[0], library.nn.functional.linear
    cell, head = layers.values()

    def forward(x):
        h = c = x.new_zeros(len(x), cell.hidden_size)
        for t in range(x.shape[1]):
            gates = linear(x[:, t], cell.weight_ih_l0, cell.bias_ih_l0)
            i, f, g, o = (gates + linear(h, cell.weight_hh_l0, cell.bias_hh_l0)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return head(h)

    return layers, forward


def runge_kutta(slope, y, dt):
    a = slope(y)
    b = slope(y + dt / 2 * a)
    c = slope(y + dt / 2 * b)
    d = slope(y + dt * c)
    return y + dt / 6 * (a + 2 * b + 2 * c + d)


def ode(work, library):
    nn, steps = library.nn, work.length
    slope = nn.Sequential(nn.Linear(*work.sizes[:2]), nn.Tanh(), nn.Linear(*work.sizes[1:]))

    def forward(y):
        for _ in range(steps):
            y = runge_kutta(slope, y, 1 / steps)
        return y

    return {"slope": slope}, forward


def recommender(work, library):
    nn, (rows, width, hidden, outputs) = library.nn, work.sizes
    users, films = nn.Embedding(rows, width), nn.Embedding(rows, width)
    head = nn.Sequential(nn.Linear(2 * width, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
    cat = library.cat

    def forward(x):
        return head(cat([users(x[:, 0]), films(x[:, 1])], 1))

    return dict(users=users, films=films, head=head), forward


def residual(work, library):
    nn, (width, hidden, outputs) = library.nn, work.sizes
    blocks = nn.ModuleList(
        nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        )
        for _ in range(work.depth)
    )
    head = nn.Linear(width, outputs)

    def forward(x):
        for block in blocks:
            x = x + block(x)
        return head(x)

    return dict(blocks=blocks, head=head), forward


def graph(work, library):
    nn, (width, outputs) = library.nn, work.sizes
    sources, targets = map(library.tensor, work.edges())
    messages, updates = (
        nn.ModuleList(nn.Linear(width, width) for _ in range(work.depth)) for _ in range(2)
    )
    head = nn.Linear(width, outputs)

    def forward(x):
        for message, update in zip(messages, updates, strict=True):
            received = x.new_zeros(x.shape).index_add(0, targets, message(x[sources]).relu())
            x = (update(x) + received).tanh()
        return head(x)

    return dict(messages=messages, updates=updates, head=head), forward


def field(work, library):
    nn = library.nn
    *layers, head = [nn.Linear(m, n) for m, n in itertools.pairwise(work.sizes)]

    def forward(x):
        for layer in layers:
            x = layer(x).sin()
        return head(x)

    return dict(layers=nn.ModuleList(layers), head=head), forward


def weights(work):
    """The values that every contender starts from, by name."""
    tg.manual_seed(0)
    layers = tg.nn.ModuleDict(globals()[work.kind](work, tg)[0])
    return {name: value.numpy() for name, value in layers.state_dict().items()}


def build(work, library):
    """The parameters, and the forward function."""
    layers, forward = globals()[work.kind](work, library)
    layers = library.nn.ModuleDict(layers)
    layers.load_state_dict({name: library.tensor(x) for name, x in weights(work).items()})
    return layers.parameters(), forward
