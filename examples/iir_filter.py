"""An 8th-order IIR filter with the bits of a float32 `scipy.signal.lfilter`.

In tree order this recurrence would multiply 8 x 8 matrices together, which loses its poles.
"""

import importlib.util

import torch

import gpuscan

ORDER = 8
# From scipy.signal.butter(8, 0.2).
B = 2.395964410377617e-05 * torch.tensor([1.0, 8, 28, 56, 70, 56, 28, 8, 1])
A = torch.tensor([1.0, -4.784514894995809, 10.445041065534665, -13.457719890241556,
                  11.129331039163981, -6.025260397297651, 2.0792738030118767,
                  -0.4172171569897821, 0.03720010070484524])  # fmt: skip


def transposed_direct_form(delays, x, b, a):
    y = delays[0] + b[0] * x
    shifted = torch.nn.functional.pad(delays[1:], (0, 1))
    return shifted + x * b[1:] - y * a[1:], y


low_pass = gpuscan.Loop(
    transposed_direct_form, torch.zeros(ORDER), shapes=((), (ORDER + 1,), (ORDER + 1,))
)


def looped(signal):
    delays, filtered = torch.zeros(ORDER), []
    for sample in signal:
        delays, y = transposed_direct_form(delays, sample, B, A)
        filtered.append(y)
    return torch.stack(filtered)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
signals = torch.randn(4, 4000)
found = gpuscan.scan((signals.to(device), B.to(device), A.to(device)), low_pass, dim=1).cpu()
assert torch.equal(found[0], looped(signals[0]))
print(f"it keeps {found.var() / signals.var():.0%} of the power, with the bits of the Python loop")

if importlib.util.find_spec("scipy"):
    from scipy.signal import lfilter

    gap = found - torch.from_numpy(lfilter(B.numpy(), A.numpy(), signals.numpy()))
    print(f"it differs from lfilter by at most {gap.abs().max():.1g}")
    assert (
        gap.abs().max() < 0.01
    )  # it is 0, unless SciPy was built to fuse multiplications and additions
