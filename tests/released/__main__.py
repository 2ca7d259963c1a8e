"""Writes the files that pin the checked-out release."""

import json
import os
import pickle
import sys
from pathlib import Path

import torch

from . import PROGRAMS
from .programs import digest, interface, noise

folder = Path(sys.argv[1])
programs = PROGRAMS[folder.name]
folder.mkdir()

os.environ["GPUSCAN_RECORD"] = str(folder / "kernels.txt")
digests = {"job": programs.job()}
del os.environ["GPUSCAN_RECORD"]

objects, x = programs.stored_objects(), noise(4, 20).float()
(folder / "objects.pickle").write_bytes(pickle.dumps(objects))
exported = torch.export.export(programs.Model(), (x,), strict=True)
for node in exported.graph.nodes:
    node.meta.pop("stack_trace", None)  # it names the author's folders
torch.export.save(exported, folder / "model.pt2")
digests |= {"objects": programs.use(objects), "model": digest(programs.Model()(x))}
digests |= {name: digest(call()) for name, call in programs.forward_calls("cpu").items()}
(folder / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")

names = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(interface().items())]
(folder / "interface.json").write_text("{\n" + ",\n".join(names) + "\n}\n")
(folder / "schema.txt").write_text(f"{torch.ops.gpuscan.run.default._schema}\n")
