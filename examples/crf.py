"""The log-partition function of a linear-chain CRF with 9 tags, over sentences of many lengths."""

import torch

import gpuscan

TAGS, BATCH, WORDS = 9, 16, 30


def forward_step(scores, emission, transitions):
    """`scores` has, for each tag, the log-sum over all paths that end in it."""
    return torch.logsumexp(scores[:, None] + transitions, 0) + emission, None


crf = gpuscan.Loop(forward_step, torch.zeros(TAGS), shapes=((TAGS,), (TAGS, TAGS)))


def scanned(emissions, transitions, lengths):
    # The first word has no transition, so it is the initial state. A masked step keeps the state.
    is_word = torch.arange(1, WORDS, device=lengths.device) < lengths[:, None]
    inputs = emissions[:, 1:], transitions
    return gpuscan.reduce(inputs, crf, dim=1, initial=emissions[:, 0], mask=is_word).logsumexp(1)


def looped(emissions, transitions, lengths):
    totals = []
    for sentence, length in zip(emissions, lengths.tolist()):
        scores = sentence[0]
        for emission in sentence[1:length]:
            scores, _ = forward_step(scores, emission, transitions)
        totals.append(scores.logsumexp(0))
    return torch.stack(totals)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
emissions = torch.randn(BATCH, WORDS, TAGS, device=device, requires_grad=True)
transitions = torch.randn(TAGS, TAGS, device=device, requires_grad=True)
lengths = torch.randint(1, WORDS + 1, (BATCH,), device=device)

found, expected = (run(emissions, transitions, lengths) for run in (scanned, looped))
torch.testing.assert_close(found, expected)
# The gradients are each word's tag probabilities, and each transition's expected count.
gradients = [torch.autograd.grad(z.sum(), (emissions, transitions)) for z in (found, expected)]
torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
likeliest = gradients[0][0][0, :8].argmax(1)
print(f"log-partition {found[0]:.3f}; likeliest first tags {likeliest.tolist()}")
