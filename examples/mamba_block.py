"""A small Mamba model trains on packed sequences, and then decodes with the bits of its prefill.

It learns to repeat each sequence's first token, which only the scan's state can remember.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, silu

import gpuscan

TOKENS, WIDTH, CHANNELS, STATES = 8, 16, 32, 16


class Mamba(nn.Module):
    """It leaves out Mamba's short convolution."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2 * TOKENS, WIDTH)
        self.to_input_and_gate = nn.Linear(WIDTH, 2 * CHANNELS)
        self.to_step_B_and_C = nn.Linear(CHANNELS, CHANNELS + 2 * STATES)
        self.log_decay = nn.Parameter(torch.linspace(-5, 0, STATES).repeat(CHANNELS, 1))
        self.D = nn.Parameter(torch.ones(CHANNELS))
        self.head = nn.Linear(CHANNELS, TOKENS)

    def project(self, tokens):
        """Each result is (batch, channels or states, length)."""
        u, z = self.to_input_and_gate(self.embedding(tokens)).chunk(2, -1)
        u = silu(u)
        delta, B, C = self.to_step_B_and_C(u).split([CHANNELS, STATES, STATES], -1)
        return u.mT, delta.mT, B.mT, C.mT, z.mT

    def mix(self, u, delta, B, C, z, **options):
        A = -self.log_decay.exp()
        return gpuscan.selective_scan(u, delta, A, B, C, self.D, z, delta_softplus=True, **options)


def packed_batch(sequences):
    """The tokens, the sequences' boundaries, and the answer at each position."""
    lengths = torch.randint(6, 20, (sequences,), device=device)
    offsets = gpuscan.cumsum(lengths, include_initial=True)
    tokens = torch.randint(TOKENS, (1, int(offsets[-1])), device=device)
    answers = tokens[0, offsets[:-1]].repeat_interleave(lengths)
    tokens[0, offsets[:-1]] += TOKENS  # first tokens have embeddings of their own
    return tokens, offsets, answers


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Mamba().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(200):
    tokens, offsets, answers = packed_batch(32)
    scores = model.head(model.mix(*model.project(tokens), offsets=offsets).mT)[0]
    optimizer.zero_grad()
    cross_entropy(scores, answers).backward()
    optimizer.step()
accuracy = (scores.argmax(1) == answers).float().mean()
print(f"accuracy after 200 updates: {accuracy:.0%}")
assert accuracy > 0.95

with torch.no_grad():
    # torch's matrix products may round differently for one token than for many, so project once.
    tokens, offsets, _ = packed_batch(4)
    inputs = model.project(tokens)
    prefill, last_states = model.mix(*inputs, offsets=offsets, return_last_state="segments")

    # Decode all four sequences as a batch, a token at a time, each until it ends.
    lengths, state = offsets.diff(), None
    for t in range(int(lengths.max())):
        positions = (offsets[:-1] + t).clamp(max=offsets[1:] - 1)
        token = [x[..., positions].transpose(0, 2) for x in inputs]
        y, state = model.mix(*token, carry=state, return_last_state=True)
        is_running, has_ended = t < lengths, t + 1 == lengths
        assert torch.equal(y[is_running, :, 0], prefill[0].T[positions[is_running]])
        assert torch.equal(state[has_ended], last_states[0].transpose(0, 1)[has_ended])
print("decoding has the bits of the prefill")
