"""Sentence embeddings: the mean of the hidden states that are not padding."""

import torch

import gpuscan

device = "cuda" if torch.cuda.is_available() else "cpu"
lengths = torch.tensor([128, 17, 0], device=device)
attention_mask = torch.arange(128, device=device) < lengths[:, None]
hidden = torch.randn(3, 128, 384, device=device)
hidden[~attention_mask] = torch.nan  # multiplying by the mask would let these through

pooled = gpuscan.mean(hidden, 1, mask=attention_mask[..., None], empty=0)

torch.testing.assert_close(pooled[1], hidden[1, :17].mean(0))
print("norms:", pooled.norm(dim=-1).tolist())
