"""Hand-written backpropagation in the styles that people write it in. All of it is right.

Each program is a function of a random generator, and gives the arguments for ``gradcheck``.
A comment ``# bug: old => new`` says how to spoil its line. Several are joined by `` ;; ``.
"""

import numpy as np

# fmt: off


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def softmax(z):
    e = np.exp(z - z.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def draw(rng, **shapes):
    return {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}


def two_layers(rng):
    """One function for the loss and its gradients."""
    X, y = rng.normal(size=(6, 4)), rng.integers(3, size=6)

    def loss(params, reg=0.1):
        W1, b1, W2, b2 = params["W1"], params["b1"], params["W2"], params["b2"]
        N, D = X.shape
        z1 = X.dot(W1) + b1
        a1 = np.tanh(z1)
        scores = a1 @ W2 + b2
        probs = softmax(scores)
        data = -np.log(probs[range(N), y]).mean()
        total = float(data) + 0.5 * reg * float(np.sum(W1 * W1) + np.sum(W2 * W2))
        dscores = probs.copy()  # bug: probs => scores
        dscores[range(N), y] -= 1  # bug: -= => += ;; -= 1 => = -1
        dscores /= N  # bug: N => D
        grads = {}
        grads["W2"] = a1.T @ dscores + reg * W2  # bug: a1.T => z1.T ;; + reg * W2 =>
        grads["b2"] = dscores.sum(axis=0)  # bug: sum => mean ;; .sum(axis=0) =>
        da1 = dscores @ W2.T  # bug: dscores => probs
        dz1 = da1 * (1 - a1**2)  # bug: a1**2 => a1 ;; a1**2 => z1**2 ;; * (1 - a1**2) =>
        grads["W1"] = X.T @ dz1 + reg * W1  # bug: dz1 => da1 ;; reg * => 2 * reg *
        grads["b1"] = dz1.sum(axis=0)  # bug: dz1 => da1
        return total, grads

    return loss, draw(rng, W1=(4, 5), b1=5, W2=(5, 3), b2=3), {"grad": True}


def columns(rng):
    """Examples in columns, a loop over layers, and the batch size divided out at the end."""
    X, Y = rng.normal(size=(3, 7)), rng.integers(2, size=(1, 7)).astype(float)

    def propagate(parameters):
        cache = {"A0": X}
        for n in range(1, 4):
            Z = np.dot(parameters["W" + str(n)], cache["A" + str(n - 1)]) + parameters["b" + str(n)]
            cache["Z" + str(n)] = Z
            cache["A" + str(n)] = sigmoid(Z) if n == 3 else np.maximum(0, Z)
        return cache

    def cost(parameters):
        A = propagate(parameters)["A3"]
        return -np.sum(Y * np.log(A) + (1 - Y) * np.log(1 - A)) / Y.shape[1]

    def backprop(parameters):
        cache, grads = propagate(parameters), {}
        m = X.shape[1]  # bug: [1] => [0]
        dZ = cache["A3"] - Y  # bug: cache["A3"] - Y => Y - cache["A3"] ;; A3 => Z3
        for n in (3, 2, 1):
            A_prev = cache["A" + str(n - 1)]
            grads["dW" + str(n)] = 1 / m * np.dot(dZ, A_prev.T)  # bug: 1 / m * =>
            grads["db" + str(n)] = np.sum(dZ, axis=1, keepdims=True) / m  # bug: / m => ;; sum => max
            if n > 1:
                dA = np.dot(parameters["W" + str(n)].T, dZ)  # bug: dZ) => dZ) / m
                dZ = dA * (cache["Z" + str(n - 1)] > 0)  # bug: > 0 => < 0 ;; > 0 => > 1 ;; dA * => dA +
        return grads

    shapes = {"W1": (6, 3), "b1": (6, 1), "W2": (6, 6), "b2": (6, 1), "W3": (1, 6), "b3": (1, 1)}
    return cost, draw(rng, **shapes), {"grad": backprop}


def modular(rng):
    """Layers as pairs of functions, with caches."""

    def affine_forward(x, w, b):
        out = x.reshape(x.shape[0], -1) @ w + b
        return out, (x, w, b)

    def affine_backward(dout, cache):
        x, w, _ = cache
        dx = (dout @ w.T).reshape(x.shape)  # bug: (dout @ => (-dout @
        dw = x.reshape(x.shape[0], -1).T @ dout  # bug: @ dout => @ dout / len(x)
        db = dout.sum(axis=0)  # bug: .sum(axis=0) => [0]
        return dx, dw, db

    def relu_forward(x):
        return np.maximum(0, x), x

    def relu_backward(dout, cache):
        dx = dout.copy()
        dx[cache <= 0] = 0  # bug: <= => > ;; cache <= => dout <=
        return dx

    def forward(x, w1, b1, w2, b2, w3, b3):
        z1, cache1 = affine_forward(x, w1, b1)
        h1, relu1 = relu_forward(z1)
        z2, cache2 = affine_forward(h1, w2, b2)
        h2, relu2 = relu_forward(z2)
        out, cache3 = affine_forward(h2 + h1, w3, b3)
        return out, (cache1, relu1, cache2, relu2, cache3)

    def backward(dout, cache):
        cache1, relu1, cache2, relu2, cache3 = cache
        dh2, dw3, db3 = affine_backward(dout, cache3)
        dz2 = relu_backward(dh2, relu2)  # bug: relu2 => relu1 ;; relu_backward(dh2, relu2) => dh2
        dh1, dw2, db2 = affine_backward(dz2, cache2)  # bug: (dz2 => (dh2
        dh1 = dh1 + dh2  # bug: dh1 + dh2 => dh1 - dh2 ;; dh1 + dh2 => dh2
        dz1 = relu_backward(dh1, relu1)
        dx, dw1, db1 = affine_backward(dz1, cache1)
        return dx, dw1, db1, dw2, db2, dw3, db3  # bug: db1, dw2, db2 => db2, dw2, db1

    inputs = draw(rng, x=(4, 2, 3), w1=(6, 5), b1=5, w2=(5, 5), b2=5, w3=(5, 2), b3=2)
    return forward, tuple(inputs.values()), {"backward": backward}


def objects(rng):
    """Layers that own their weights, and store their gradients."""

    def dsigmoid(z):
        s = sigmoid(z)
        return s * (1 - s)  # bug: 1 - s => 1 + s ;; s * (1 - s) => z * (1 - z)

    class Dense:
        def __init__(self, rows, columns):
            self.W, self.b = rng.normal(size=(rows, columns)), rng.normal(size=(1, columns))
            self.dW = np.zeros_like(self.W)

        def __call__(self, x):
            self.x = x
            self.z = x @ self.W + self.b
            self.a = sigmoid(self.z)
            return self.a

        def backward(self, grad):
            delta = grad * dsigmoid(self.z)  # bug: self.z => self.a ;; grad * => grad /
            self.dW += self.x.T @ delta  # bug: delta => grad ;; += => -=
            self.db = delta.sum(0)  # bug: sum => mean
            return delta @ self.W.T  # bug: delta => grad

    class Network:
        def __init__(self):
            self.layers = [Dense(3, 4), Dense(4, 4), Dense(4, 2)]

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

        def backward(self, grad):
            for layer in reversed(self.layers):
                grad = layer.backward(grad)
            return grad

    net = Network()
    return net.forward, rng.normal(size=(5, 3)), {"backward": net.backward}


def batch_norm(rng):
    """In small stages."""

    def forward(x, gamma, beta):
        mu = x.mean(axis=0)
        xmu = x - mu
        var = np.mean(xmu**2, axis=0)
        std = np.sqrt(var + 1e-5)
        xhat = xmu / std
        return gamma * xhat + beta, (xhat, xmu, std, var, gamma)

    def backward(dout, cache):
        xhat, xmu, std, var, gamma = cache  # bug: std, var => var, std
        N, D = dout.shape  # bug: N, D => D, N
        dbeta = dout.sum(axis=0)
        dgamma = np.sum(dout * xhat, axis=0)  # bug: xhat => xmu
        dxhat = dout * gamma  # bug: * gamma =>
        dstd = -np.sum(dxhat * xmu, axis=0) / std**2  # bug: -np => np ;; std**2 => std
        dvar = 0.5 * dstd / std  # bug: 0.5 * => ;; / std => / var
        dxmu1 = dxhat / std  # bug: / => *
        dxmu2 = 2 * xmu * dvar / N  # bug: 2 * => ;; / N => / (N - 1)
        dxmu = dxmu1 + dxmu2  # bug: + dxmu2 =>
        dmu = -dxmu.sum(axis=0)  # bug: -dxmu => dxmu
        dx = dxmu + dmu / N  # bug: / N => ;; + dmu / N =>
        return dx, dgamma, dbeta

    return forward, tuple(draw(rng, x=(6, 4), gamma=4, beta=4).values()), {"backward": backward}


def layer_norm(rng):
    """In a closed form, whose parts are the gradients of nothing. It works in float32."""

    def forward(x, g, b):
        x = x.astype(np.float32)
        rstd = 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        norm = (x - x.mean(-1, keepdims=True)) * rstd
        return norm * g.astype(np.float32) + b.astype(np.float32), (norm, rstd, g)

    def backward(dout, cache):
        norm, rstd, g = cache
        db = dout.sum((0, 1))
        dg = (dout * norm).sum((0, 1))  # bug: * norm => ;; .sum => .mean
        dnorm = dout * g  # bug: * g => / g
        centre = dnorm.mean(-1, keepdims=True)  # bug: mean => sum ;; (-1 => (1 ;; dnorm => dout
        along = (dnorm * norm).mean(-1, keepdims=True)  # bug: dnorm * => dout *
        dx = dnorm - centre - norm * along  # bug: - centre => + centre ;; norm * along => along ;; - centre =>
        dx *= rstd  # bug: *= => /=
        return dx.astype(np.float32), dg, db

    inputs = [x.astype(np.float32) for x in draw(rng, x=(2, 3, 5), g=5, b=5).values()]
    return forward, inputs, {"backward": backward}


def convolution(rng):
    """With a loop over the windows."""

    def forward(x, w, b, stride, pad):
        xp = np.pad(x, ((0, 0), (0, 0), (pad, pad), (pad, pad)))
        size = 1 + (xp.shape[2] - 3) // stride
        out = np.zeros((len(x), len(w), size, size))
        for f in range(len(w)):
            for i in range(size):
                for j in range(size):
                    patch = xp[:, :, i * stride : i * stride + 3, j * stride : j * stride + 3]
                    out[:, f, i, j] = np.sum(patch * w[f], axis=(1, 2, 3)) + b[f]
        return out, (xp, w, stride, pad)

    def backward(dout, cache):
        xp, w, stride, pad = cache
        dxp, dw = np.zeros_like(xp), np.zeros_like(w)
        db = dout.sum(axis=(0, 2, 3))  # bug: (0, 2, 3) => (1, 2, 3)
        for f in range(dout.shape[1]):
            for i in range(dout.shape[2]):  # bug: [2]) => [2] - 1)
                for j in range(dout.shape[3]):
                    top = i * stride  # bug: * stride =>
                    left = j * stride  # bug: j * => i *
                    g = dout[:, f, i, j][:, None, None, None]  # bug: i, j => j, i
                    window = xp[:, :, top : top + 3, left : left + 3]  # bug: top : top + => left : left +
                    dw[f] += np.sum(window * g, axis=0)  # bug: += => = ;; sum => mean
                    dxp[:, :, top : top + 3, left : left + 3] += w[f] * g  # bug: += => = ;; w[f] => w[0] ;; w[f] => w[f, :, ::-1, ::-1]
        dx = dxp[:, :, pad:-pad, pad:-pad]  # bug: pad:-pad] => : -2 * pad]
        return dx, dw, db

    inputs = draw(rng, x=(2, 2, 5, 5), w=(2, 2, 3, 3), b=2)
    return forward, (*inputs.values(), 2, 1), {"backward": backward}


def pooling(rng):
    """A maximum and a mean, by reshaping."""

    def forward(x):
        N, C, H, W = x.shape
        blocks = x.reshape(N, C, H // 2, 2, W // 2, 2)
        peaks = blocks.max(axis=(3, 5))
        return peaks.mean(axis=(2, 3)) ** 2, (blocks, peaks)

    def backward(dout, cache):
        blocks, peaks = cache
        N, C, H, W = peaks.shape
        dmean = 2 * peaks.mean(axis=(2, 3)) * dout  # bug: 2 * peaks => peaks ;; .mean => .max
        dpeaks = np.ones((N, C, H, W)) * dmean[:, :, None, None] / (H * W)  # bug: H * W => H + W
        mask = blocks == peaks[:, :, :, None, :, None]  # bug: == => != ;; == => <=
        shares = mask / mask.sum(axis=(3, 5), keepdims=True)
        dblocks = shares * dpeaks[:, :, :, None, :, None]  # bug: shares * => blocks * shares *
        return dblocks.reshape(N, C, 2 * H, 2 * W)  # bug: dblocks.r => dblocks.swapaxes(2, 3).r

    return forward, rng.normal(size=(2, 2, 6, 4)), {"backward": backward}


def recurrent(rng):
    """A character model, with its states in dicts."""
    tokens = rng.integers(4, size=7)

    def loss(Wxh, Whh, Why, bh, by):
        xs, hs, ps, total = {}, {-1: np.full((5, 1), 0.1)}, {}, 0
        for t in range(6):
            xs[t] = np.zeros((4, 1))
            xs[t][tokens[t]] = 1
            hs[t] = np.tanh(Wxh @ xs[t] + Whh @ hs[t - 1] + bh)
            y = Why @ hs[t] + by
            ps[t] = np.exp(y) / np.sum(np.exp(y))
            total += -np.log(ps[t][tokens[t + 1], 0])
        dWxh, dWhh, dWhy, dbh, dby = (np.zeros_like(p) for p in (Wxh, Whh, Why, bh, by))
        dnext = np.zeros((5, 1))  # bug: zeros => ones
        for t in reversed(range(6)):  # bug: reversed(range(6)) => range(6) ;; range(6) => range(1, 6)
            dy = np.copy(ps[t])
            dy[tokens[t + 1]] -= 1  # bug: t + 1 => t
            dWhy += dy @ hs[t].T  # bug: hs[t] => hs[t - 1]
            dby += dy  # bug: += => =
            dh = Why.T @ dy + dnext  # bug: + dnext => ;; + dnext => - dnext
            draw = (1 - hs[t] * hs[t]) * dh  # bug: hs[t] * hs[t] => hs[t]
            dbh += draw  # bug: draw => dh
            dWxh += draw @ xs[t].T
            dWhh += draw @ hs[t - 1].T  # bug: t - 1 => t ;; += => =
            dnext = Whh.T @ draw  # bug: Whh.T => Whh ;; draw => dh ;; Whh.T @ => ;; dnext = => dnext +=
        return total, dWxh, dWhh, dWhy, dbh, dby

    inputs = draw(rng, Wxh=(5, 4), Whh=(5, 5), Why=(4, 5), bh=(5, 1), by=(4, 1))
    return loss, tuple(inputs.values()), {"grad": True}


def lstm(rng, steps=4, width=3, batch=2):
    """With a function for one step."""
    H = width

    def step(x, h, c, Wx, Wh, b):
        a = x @ Wx + h @ Wh + b
        i, f, o = sigmoid(a[:, :H]), sigmoid(a[:, H : 2 * H]), sigmoid(a[:, 2 * H : 3 * H])
        g = np.tanh(a[:, 3 * H :])
        next_c = f * c + i * g
        next_h = o * np.tanh(next_c)
        return next_h, next_c, (x, h, c, Wx, Wh, i, f, o, g, next_c)

    def step_backward(dnext_h, dnext_c, cache):
        x, h, c, Wx, Wh, i, f, o, g, next_c = cache  # bug: i, f => f, i
        squashed = np.tanh(next_c)  # bug: next_c => c
        do = dnext_h * squashed  # bug: squashed => next_c
        dc = dnext_c + dnext_h * o * (1 - squashed**2)  # bug: dnext_c + => ;; * o =>
        da = np.zeros((len(x), 4 * H))
        da[:, :H] = dc * g * i * (1 - i)  # bug: * g =>
        da[:, H : 2 * H] = dc * c * f * (1 - f)  # bug: * c => * next_c
        da[:, 2 * H : 3 * H] = do * o * (1 - o)  # bug: o * (1 - o) => (1 - o**2)
        da[:, 3 * H :] = dc * i * (1 - g**2)  # bug: (1 - g**2) => g * (1 - g)
        dprev_c = dc * f  # bug: * f => ;; dc * => dnext_c *
        return da @ Wx.T, da @ Wh.T, dprev_c, x.T @ da, h.T @ da, da.sum(0)  # bug: h.T @ => c.T @

    def forward(x, h0, Wx, Wh, b):
        hs, h, c, caches = np.zeros((batch, steps, H)), h0, np.zeros_like(h0), []
        for t in range(steps):
            h, c, cache = step(x[:, t], h, c, Wx, Wh, b)
            hs[:, t] = h
            caches.append(cache)
        return hs, caches

    def backward(dhs, caches):
        dx, dh, dc = np.zeros((batch, steps, 2)), np.zeros((batch, H)), np.zeros((batch, H))
        dWx, dWh, db = 0, 0, 0
        for t in range(steps - 1, -1, -1):
            dx[:, t], dh, dc, *parts = step_backward(dhs[:, t] + dh, dc, caches[t])  # bug: + dh, => , ;; caches[t] => caches[t - 1]
            dWx = dWx + parts[0]  # bug: dWx + =>
            dWh = dWh + parts[1]
            db = db + parts[2]
        return dx, dh, dWx, dWh, db  # bug: dx, dh => dx, dc

    inputs = draw(rng, x=(batch, steps, 2), h0=(batch, H), Wx=(2, 4 * H), Wh=(H, 4 * H), b=4 * H)
    return forward, tuple(inputs.values()), {"backward": backward}


def attention(rng):
    """With two heads and a causal mask."""

    def heads(x):
        return x.reshape(2, 4, 2, 3).transpose(0, 2, 1, 3)

    def forward(x, p):
        q, k, v = heads(x @ p["Wq"]), heads(x @ p["Wk"]), heads(x @ p["Wv"])
        scores = q @ k.swapaxes(-1, -2) / np.sqrt(3)
        A = softmax(np.where(np.tri(4, dtype=bool), scores, -1e9))
        out = (A @ v).transpose(0, 2, 1, 3).reshape(x.shape)
        return out, {"x": x, "q": q, "k": k, "v": v, "A": A, "p": p}

    def merge(x):
        return x.transpose(0, 2, 1, 3).reshape(2, 4, 6)  # bug: .transpose(0, 2, 1, 3) =>

    def backward(dout, cache):
        x, p, A = cache["x"], cache["p"], cache["A"]
        dheads = heads(dout)
        dv = A.swapaxes(-1, -2) @ dheads  # bug: .swapaxes(-1, -2) =>
        dA = dheads @ cache["v"].swapaxes(-1, -2)  # bug: "v" => "k"
        inner = np.sum(dA * A, axis=-1, keepdims=True)  # bug: -1 => -2 ;; dA * A => dA
        dscores = A * (dA - inner)  # bug: (dA - inner) => (1 - A) * dA ;; - inner => + inner
        scale = 1 / np.sqrt(3)  # bug: np.sqrt(3) => 3
        dq = merge(dscores @ cache["k"] * scale)  # bug: * scale => ;; "k" => "q"
        dk = merge(dscores.swapaxes(-1, -2) @ cache["q"] * scale)  # bug: .swapaxes(-1, -2) =>
        dv = merge(dv)
        grads = {
            "Wq": np.einsum("btd,bte->de", x, dq),  # bug: ->de => ->ed
            "Wk": np.einsum("btd,bte->de", x, dk),  # bug: dk => dq
            "Wv": np.einsum("btd,bte->de", x, dv),
        }
        dx = dq @ p["Wq"].T + dk @ p["Wk"].T  # bug: Wk"].T => Wk"]
        dx += dv @ p["Wv"].T  # bug: += => =
        return dx, grads

    weights = draw(rng, Wq=(6, 6), Wk=(6, 6), Wv=(6, 6))
    return forward, (rng.normal(size=(2, 4, 6)), weights), {"backward": backward}


def embedding(rng):
    """A bag of words with negative sampling, in a model that owns its float32 weights."""
    context, words = rng.integers(5, size=(4, 3)), rng.integers(5, size=(4, 2))
    signs = np.array([1, -1], np.float32)

    class Model:
        def __init__(self):
            self.params = {k: x.astype(np.float32) for k, x in draw(rng, E=(5, 3), U=(5, 3)).items()}

        def loss(self):
            self.h = self.params["E"][context].mean(axis=1)
            self.u = self.params["U"][words]
            self.p = sigmoid(signs * np.einsum("nd,nkd->nk", self.h, self.u))
            return float(-np.log(self.p).sum() / 4)

        def gradients(self):
            dscore = (self.p - 1) * signs / 4  # bug: * signs => ;; / 4 => ;; self.p - 1 => self.p
            dh = np.einsum("nk,nkd->nd", dscore, self.u)  # bug: dscore => self.p
            du = dscore[:, :, None] * self.h[:, None, :]  # bug: self.h[:, None, :] => self.u
            dE, dU = np.zeros((5, 3), np.float32), np.zeros((5, 3), np.float32)
            np.add.at(dU, words, du)  # bug: np.add.at(dU, words, du) => dU[words] += du
            for n in range(4):
                for word in context[n]:  # bug: context[n] => set(context[n])
                    dE[word] += dh[n] / 3  # bug: += => = ;; / 3 =>
            return {"dE": dE, "dU": dU}

    model = Model()
    return lambda _: model.loss(), model.params, {"grad": lambda _: model.gradients()}


def ode(rng):
    """The discrete adjoint of Euler's method, with the parameters in one vector."""
    dt, target = 0.1, rng.normal(size=3)

    def solve(theta):
        A, c = theta[:9].reshape(3, 3), theta[9:]
        ys = [np.array([1.0, -0.5, 0.3])]
        for _ in range(6):
            ys.append(ys[-1] + dt * np.sin(A @ ys[-1] + c))
        return A, c, ys

    def misfit(theta):
        return 0.5 * np.sum((solve(theta)[2][-1] - target) ** 2)

    def adjoint(theta):
        A, c, ys = solve(theta)
        lam = ys[-1] - target  # bug: ys[-1] => ys[-2] ;; ys[-1] - target => 2 * (ys[-1] - target)
        gA, gc = np.zeros((3, 3)), np.zeros(3)
        for k in range(5, -1, -1):  # bug: -1, -1 => 0, -1
            pre = A @ ys[k] + c  # bug: ys[k] => ys[k + 1] ;; + c =>
            mu = dt * np.cos(pre) * lam  # bug: cos => sin ;; dt * =>
            gA += np.outer(mu, ys[k])  # bug: mu, ys[k] => ys[k], mu
            gc += mu  # bug: mu => lam
            lam = lam + A.T @ mu  # bug: A.T => A ;; lam + => ;; + A => - A
        return np.concatenate([gA.ravel(), gc])  # bug: gA.ravel => gA.T.ravel

    return misfit, rng.normal(size=12), {"grad": adjoint}


def by_example(rng):
    """One example at a time, with lists of weights."""
    data = [(rng.normal(size=3), rng.normal(size=2)) for _ in range(3)]
    slope = lambda a: 1 - a**2  # bug: a**2 => a  # noqa: E731

    def activations(weights, biases, x):
        found = [x]
        for w, b in zip(weights, biases, strict=True):
            found.append(np.tanh(w @ found[-1] + b))
        return found

    def cost(weights, biases):
        return sum(0.5 * np.sum((activations(weights, biases, x)[-1] - y) ** 2) for x, y in data)

    def backprop(weights, biases):
        nabla_w, nabla_b = [np.zeros(w.shape) for w in weights], [np.zeros(b.shape) for b in biases]
        for x, y in data:
            a = activations(weights, biases, x)
            delta = (a[-1] - y) * slope(a[-1])  # bug: * slope(a[-1]) => ;; a[-1] - y => y - a[-1]
            for k in range(1, 4):
                nabla_b[-k] += delta  # bug: += => =
                nabla_w[-k] += np.outer(delta, a[-k - 1])  # bug: += => -=
                delta = (weights[-k].T @ delta) * slope(a[-k - 1])  # bug: * slope(a[-k - 1]) => ;; slope(a[-k - 1]) => a[-k - 1]
        return nabla_w, nabla_b

    sizes = [(4, 3), (4, 4), (2, 4)]
    inputs = [rng.normal(size=s) / 2 for s in sizes], [rng.normal(size=s[0]) / 2 for s in sizes]
    return cost, inputs, {"grad": backprop}


PROGRAMS = [two_layers, columns, modular, objects, batch_norm, layer_norm, convolution, pooling]
PROGRAMS += [recurrent, lstm, attention, embedding, ode, by_example]
