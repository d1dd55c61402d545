"""A QPSK receiver that learns its channel and its impulsive noise with no pilot symbols."""

import numpy as np

from monro.report.streams import plot_constellation
from monro.stream import BlindChannel

rng = np.random.default_rng(2)
symbol_count, channel = 40_000, 0.9 * np.exp(0.5j)
sent = np.exp(1j * np.pi * (rng.integers(4, size=symbol_count) / 2 + 0.25))
variances = np.where(rng.random(symbol_count) < 0.08, 4.0, 0.08)
received = channel * sent + np.sqrt(variances / 2) * (
    rng.normal(size=symbol_count) + 1j * rng.normal(size=symbol_count)
)

receiver = BlindChannel("qpsk", random_state=0)
decided = np.concatenate([receiver.partial_fit(block).predict(block) for block in np.split(received, 40)])
print(receiver.summary())

# A real link resolves the 90-degree phase ambiguity by differential coding; this channel's phase is within 45 degrees.
informed = np.exp(1j * np.pi * (np.floor(np.angle(received / channel) / (np.pi / 2)) / 2 + 0.25))
print(f"True channel {channel:.4f}")
print(
    f"Symbol errors: {np.mean(abs(decided - sent) > 0.1):.2%} blind, {np.mean(abs(informed - sent) > 0.1):.2%} informed"
)

plot_constellation(receiver, received).savefig("streams-qpsk.png", dpi=110)
