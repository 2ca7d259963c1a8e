"""A network of leaky integrate-and-fire neurons learns which of two input patterns it sees."""

import torch

import gpuscan

STEPS, BATCH, INPUTS, HIDDEN = 50, 64, 20, 32


def neuron(voltage, current, decay):
    voltage = decay * voltage + current
    # A spike is 0 or 1, so its gradient is borrowed from a sigmoid.
    spike = gpuscan.with_gradient_of(voltage >= 1, torch.sigmoid(4 * (voltage - 1)))
    return voltage - spike, spike


layer = gpuscan.Loop(neuron, initial=0.0)


def scanned(currents, decay):
    return gpuscan.scan((currents, decay), layer, dim=0)


def looped(currents, decay):
    voltage, spikes = 0.0, []
    for current in currents:
        voltage, spike = neuron(voltage, current, decay)
        spikes.append(spike)
    return torch.stack(spikes)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
labels = torch.randint(2, (BATCH,), device=device)
rates = 0.4 * torch.rand(2, INPUTS, device=device)
events = (torch.rand(STEPS, BATCH, INPUTS, device=device) < rates[labels]).float()
synapses, readout = (
    torch.nn.Linear(INPUTS, HIDDEN, device=device),
    torch.nn.Linear(HIDDEN, 2, device=device),
)
decay = torch.full((HIDDEN,), 0.9, device=device, requires_grad=True)

found, expected = (run(synapses(events), decay) for run in (scanned, looped))
assert torch.equal(found, expected)
gradients = [torch.autograd.grad(spikes.mean(), decay) for spikes in (found, expected)]
torch.testing.assert_close(*gradients)

optimizer = torch.optim.Adam([*synapses.parameters(), *readout.parameters(), decay], lr=0.02)
for _ in range(40):
    scores = readout(scanned(synapses(events), decay).mean(0))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(scores, labels).backward()
    optimizer.step()
accuracy = (scores.argmax(1) == labels).float().mean()
print(f"accuracy after 40 updates: {accuracy:.0%}")
assert accuracy > 0.95
