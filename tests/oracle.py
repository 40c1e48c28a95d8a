"""What the ops should compute, in plain NumPy float64. It shares no code with the library."""

import collections

import numpy as np


def wide(x):
    return np.asarray(x).astype(np.float64)


def repetition_penalties(logits, seen, penalties):
    x, penalties = wide(logits), wide(penalties)[:, None]
    return np.where(seen, np.where(x > 0, x / penalties, x * penalties), x)


def penalties(logits, prompt, output, repetition, frequency, presence):
    x = wide(logits)
    for token in {*prompt, *output}:
        x[token] = x[token] / repetition if x[token] > 0 else x[token] * repetition
    for token, count in collections.Counter(output).items():
        x[token] -= frequency * count + presence
    return x


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution that one row is drawn from."""
    x = wide(logits)
    if temperature == 0:
        return (np.arange(len(x)) == np.argmax(x)).astype(np.float64)
    p = softmax(x / temperature)
    kept = np.argsort(-x, kind="stable")
    kept = kept[p[kept] >= min_p * p.max()]
    if top_k > 0:
        kept = kept[:top_k]
    if top_p < 1:
        kept = kept[: np.searchsorted(np.cumsum(p[kept]), top_p * p[kept].sum()) + 1]
    result = np.zeros_like(p)
    result[kept] = p[kept] / p[kept].sum()
    return result


def next_token(logits, prompt, output, params, eos=(), bitmask=None):
    """The distribution of a row's next token, or None if nothing is allowed."""
    x = wide(logits)
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    for token in range(len(x)):
        if bitmask is not None and not int(bitmask[token // 32]) & (1 << token % 32):
            x[token] = -np.inf
    if params.allowed_token_ids:
        x[np.setdiff1d(np.arange(len(x)), params.allowed_token_ids)] = -np.inf
    if len(output) < params.min_tokens:
        x[[*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos)]] = -np.inf
    for *start, last in params.bad_words or ():
        if not start or list(output[-len(start) :]) == start:
            x[last] = -np.inf
    if x.max() == -np.inf:
        return None
    strengths = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    x = penalties(x, prompt, output, *strengths)
    return probabilities(x, params.temperature, params.top_k, params.top_p, params.min_p)


def likeliest(probabilities, count):
    ranked = np.argsort(-probabilities, kind="stable")[:count]
    return ranked[probabilities[ranked] > 0].tolist()


def rope(x, positions, table, interleaved=False):
    x, table = wide(x), wide(table)
    half = table.shape[1] // 2
    first = np.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    for heads, position in zip(x, positions, strict=True):
        if position >= 0:
            turn = table[position, :half] + 1j * table[position, half:]
            turned = (heads[:, first] + 1j * heads[:, second]) * turn
            heads[:, first], heads[:, second] = turned.real, turned.imag
    return x


def normed_qkv(qkv, positions, table, q_weight, k_weight, heads, eps):
    x = wide(qkv).reshape(len(qkv), -1, len(q_weight))
    q, (k, v) = x[:, :heads], np.split(x[:, heads:], 2, axis=1)

    def prepare(x, weight):
        root_mean_square = np.sqrt((x**2).mean(axis=2, keepdims=True) + eps)
        return rope(x / root_mean_square * wide(weight), positions, table)

    return prepare(q, q_weight), prepare(k, k_weight), v


def linear(x, weights, bias=None, norm_weight=None, eps=1e-6, gated=False, residual=None):
    x = wide(x)
    if norm_weight is not None:
        x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + eps) * wide(norm_weight)
    out = x @ wide(weights) + (0 if bias is None else wide(bias))
    if gated:
        gate, up = np.split(out, 2, axis=1)
        out = gate / (1 + np.exp(-gate)) * up
    return out + (0 if residual is None else wide(residual))


def attention(q, k, v, scale=None, *, sliding_window=None, logits_soft_cap=None, sinks=None):
    """One token's `[heads, head_dim]` over `[tokens, kv_heads, head_dim]`."""
    q = wide(q)
    if not len(k):
        return np.zeros_like(q)
    k, v = (np.repeat(wide(x), len(q) // x.shape[1], axis=1) for x in (k, v))
    if sliding_window:
        k, v = k[-sliding_window:], v[-sliding_window:]
    scores = np.einsum("hd,thd->ht", q, k) * (scale or q.shape[1] ** -0.5)
    if logits_soft_cap:
        scores = logits_soft_cap * np.tanh(scores / logits_soft_cap)
    if sinks is not None:
        scores, v = np.column_stack([scores, wide(sinks)]), np.concatenate([v, 0 * v[:1]])
    return np.einsum("ht,thd->hd", softmax(scores), v)


def _each_sequence(states, lengths, slots, resume, advance, y):
    """Run `advance(state, token) -> (state, output)` over every sequence's tokens in turn."""
    states, start = np.array(states).astype(np.float64), 0
    for length, slot, resumes in zip(lengths, slots, resume, strict=True):
        if slot >= 0 and length:
            state = states[slot] if resumes else np.zeros_like(states[slot])
            for token in range(start, start + length):
                state, y[token] = advance(state, token)
            states[slot] = state
        start += length
    return y, states


def causal_conv(x, weight, bias, states, lengths, slots, resume):
    x, weight, bias = (np.asarray(v).astype(np.float64) for v in (x, weight, bias))

    def advance(state, t):
        window = np.vstack([state, x[t]])
        return window[1:], (window * weight).sum(axis=0) + bias

    return _each_sequence(states, lengths, slots, resume, advance, np.zeros(x.shape))


def mamba2_scan(x, dt, a, b, c, d, states, lengths, slots, resume):
    x, dt, a, b, c, d = (np.asarray(v).astype(np.float64) for v in (x, dt, a, b, c, d))
    group = np.arange(len(a)) * b.shape[1] // len(a)

    def advance(h, t):
        h = np.exp(dt[t] * a)[:, None, None] * h + np.einsum(
            "h,hp,hn->hpn", dt[t], x[t], b[t, group]
        )
        return h, np.einsum("hpn,hn->hp", h, c[t, group]) + d[:, None] * x[t]

    return _each_sequence(states, lengths, slots, resume, advance, np.zeros(x.shape))


def gated_delta_rule(q, k, v, g, beta, states, lengths, slots, resume):
    q, k, v, g, beta = (np.asarray(x).astype(np.float64) for x in (q, k, v, g, beta))
    q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))

    def advance(h, t):
        h = np.exp(g[t])[:, None, None] * h
        h = h + np.einsum("h,hp,hn->hpn", beta[t], v[t] - np.einsum("hpn,hn->hp", h, k[t]), k[t])
        return h, np.einsum("hpn,hn->hp", h, q[t])

    return _each_sequence(states, lengths, slots, resume, advance, np.zeros(v.shape))


def experts(x, matrices, ids, weights):
    """Each token's weighted sum of its experts' products. Id -1 is no expert."""
    x, matrices, out = wide(x), wide(matrices), np.zeros((len(x), matrices.shape[2]))
    for token, choice in np.argwhere(ids >= 0):
        out[token] += weights[token, choice] * (x[token] @ matrices[ids[token, choice]])
    return out


def gated(activation, projected):
    gate, up = np.split(projected, 2, axis=-1)
    if activation == "silu":
        return gate / (1 + np.exp(-gate)) * up
    return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up


def mxfp4(blocks, scales):
    """As `[experts, inputs, outputs]`."""
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    codes = np.stack([blocks % 16, blocks // 16], axis=-1).reshape(*scales.shape, 32)
    values = np.array(sizes + [-size for size in sizes])[codes] * 2 ** (scales[..., None] - 127.0)
    return values.reshape(*scales.shape[:2], -1).swapaxes(1, 2)


def in_fp8(x, group_size):
    """Rounded to FP8, where each group's largest entry is scaled to lie from 128 to 256."""
    groups = wide(x).reshape(-1, group_size)
    scales = 2 ** (np.floor(np.log2(abs(groups).max(axis=1, keepdims=True) + 1e-30)) - 7)
    return (wide((groups / scales).astype("float8_e4m3fn")) * scales).reshape(x.shape)
