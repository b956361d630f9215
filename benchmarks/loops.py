"""Whole loops of small calls, beside the same source code under PyTorch.

Run as `python benchmarks/loops.py`, with the `bench` extra installed.
"""

from types import SimpleNamespace

import numpy as np
import torch
from side_by_side import assert_agree, report, timers
from timing import interleaved

import pynative as pn


def torch_gradients(function, weights):
    leaves = [each.detach().requires_grad_() for each in weights]
    return torch.autograd.grad(function(leaves), leaves)


# What the two libraries spell differently.
OURS = SimpleNamespace(
    tensor=pn.Tensor,
    layer_norm=pn.layer_norm,
    linear=pn.linear,
    gelu=pn.gelu,
    chunk=lambda x, parts, axis: pn.split(x, parts, axis=axis),
    gradients=lambda function, weights: pn.grad(function)(weights),
)
THEIRS = SimpleNamespace(
    tensor=torch.tensor,
    layer_norm=lambda x, weight, bias: torch.layer_norm(x, weight.shape, weight, bias),
    linear=torch.nn.functional.linear,
    gelu=torch.nn.functional.gelu,
    chunk=lambda x, parts, axis: torch.chunk(x, parts, axis),
    gradients=torch_gradients,
)


def random_tensors(own, *shapes, scale=0.2):
    rng = np.random.default_rng(0)
    return [own.tensor(scale * rng.standard_normal(shape, np.float32)) for shape in shapes]


def decoding(xp, own):
    """Decoding 600 tokens with a growing cache"""
    # The cache takes more lengths than an op keeps executables, so each run meets new shapes.
    start, wq, wk, wv = random_tensors(own, (1, 16), (16, 16), (16, 16), (16, 16))

    def run():
        x = keys = values = start
        for _ in range(600):
            keys, values = xp.concat([keys, x @ wk]), xp.concat([values, x @ wv])
            weights = xp.softmax((x @ wq) @ keys.T / 4.0, -1)
            x = xp.tanh(start + weights @ values)
        return x

    return run


def lstm(xp, own):
    """An LSTM over 50 steps"""
    inputs, w, u, b = random_tensors(own, (50, 4, 16), (128, 16), (128, 32), 128)

    def run():
        h = c = xp.zeros((4, 32))
        for x in inputs:
            i, f, g, o = own.chunk(own.linear(x, w, b) + own.linear(h, u), 4, 1)
            c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
            h = xp.sigmoid(o) * xp.tanh(c)
        return h

    return run


def adam(xp, own):
    """A step of Adam over 200 small parameters"""
    shapes = [(1 + i % 10, 1 + i // 10) for i in range(200)]
    weights, gradients = random_tensors(own, *shapes), random_tensors(own, *shapes, scale=1.0)
    means, squares = ([xp.zeros(shape) for shape in shapes] for _ in range(2))

    def run():
        for weight, g, mean, square in zip(weights, gradients, means, squares, strict=True):
            mean *= 0.9
            mean += 0.1 * g
            square *= 0.999
            square += 0.001 * g * g
            weight -= 1e-3 * mean / (xp.sqrt(square) + 1e-8)
        return weights

    return run


def physics(xp, own):
    """20 steps of 12 bodies under gravity"""
    start, push = random_tensors(own, (12, 3), (12, 3), scale=1.0)

    def run():
        position, velocity = start, push
        for _ in range(20):
            offsets = position[None, :, :] - position[:, None, :]
            distances = (offsets**2).sum(axis=-1, keepdims=True) + 0.1
            velocity = velocity + 0.01 * (offsets * distances**-1.5).sum(axis=1)
            velocity = xp.where(abs(position) > 2, -velocity, velocity)
            position = position + 0.01 * velocity
        return position

    return run


def kalman(xp, own):
    """A Kalman filter over 30 readings"""
    readings, drift, sensor = random_tensors(own, (30, 2), (4, 4), (2, 4))
    identity, noise = xp.eye(4), 0.1 * xp.eye(2)
    step = 0.9 * identity + 0.1 * drift

    def run():
        state, covariance = xp.zeros(4), identity
        for reading in readings:
            state, covariance = step @ state, step @ covariance @ step.T + 0.01 * identity
            gain = covariance @ sensor.T @ xp.linalg.inv(sensor @ covariance @ sensor.T + noise)
            state = state + gain @ (reading - sensor @ state)
            covariance = (identity - gain @ sensor) @ covariance
        return state

    return run


def transformer_gradients(xp, own):
    """The gradients of a small transformer block"""
    x, *weights = random_tensors(own, (2, 8, 32), (96, 32), (32, 32), (64, 32), (32, 64), 32, 32)

    def loss(weights):
        qkv, out, up, down, scale, shift = weights
        parts = own.chunk(own.linear(own.layer_norm(x, scale, shift), qkv), 3, -1)
        q, k, v = (xp.swapaxes(each.reshape(2, 8, 4, 8), 1, 2) for each in parts)
        heads = xp.softmax(q @ k.mT / 8**0.5, -1) @ v
        y = x + own.linear(xp.swapaxes(heads, 1, 2).reshape(2, 8, 32), out)
        y = y + own.linear(own.gelu(own.linear(own.layer_norm(y, scale, shift), up)), down)
        return (y * y).mean()

    return lambda: own.gradients(loss, weights)


def measurements():
    for loop in (decoding, lstm, adam, physics, kalman, transformer_gradients):
        with torch.inference_mode(loop is not transformer_gradients):
            ours, theirs = loop(pn, OURS), loop(torch, THEIRS)
            assert_agree(ours(), theirs(), loop.__doc__)
            yield loop.__doc__, interleaved(timers(ours, theirs), rounds=20)


if __name__ == "__main__":
    report("Loop", measurements())
