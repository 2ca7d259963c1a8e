"""A hidden Markov model's forward pass and Viterbi scores: matrix products in two semirings."""

import torch

import gpuscan

STATES = 3


def semiring(total) -> gpuscan.Operator:
    """The first step's rows are all alike, so any row of the product holds the scores."""
    return gpuscan.Operator(
        lambda a, b: total(a[:, :, None] + b, 1),
        identity=torch.eye(STATES).log(),
        finish=lambda product: product[0],
    )


def scanned(total, prior, transitions, emissions) -> torch.Tensor:
    first = (prior + emissions[:1, None]).expand(1, STATES, STATES)
    steps = torch.cat([first, transitions + emissions[1:, None]])
    return gpuscan.scan(steps, semiring(total), dim=0)


def looped(total, prior, transitions, emissions) -> torch.Tensor:
    scores = [prior + emissions[0]]
    for emission in emissions[1:]:
        scores.append(total(scores[-1][:, None] + transitions, 0) + emission)
    return torch.stack(scores)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
prior = torch.randn(STATES, device=device).log_softmax(0)
transitions = torch.randn(STATES, STATES, device=device).log_softmax(1)
emissions = torch.randn(100, STATES, device=device, requires_grad=True)
model = prior, transitions, emissions

for name, total in (("log-likelihood", torch.logsumexp), ("best path's score", torch.amax)):
    found, expected = (total(f(total, *model)[-1], 0) for f in (scanned, looped))
    # The gradient is each state's posterior probability, or marks the best path.
    weights = [torch.autograd.grad(score, emissions)[0] for score in (found, expected)]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    print(f"{name}: {found:.3f}; first states {weights[0][:8].argmax(1).tolist()}")
