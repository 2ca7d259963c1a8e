import ast

import gpuscan

from .processes import ROOT

# A module imports only from those after it.
LAYERS = """
    __main__ cli tuner timing warmup catalog nn distributed scans reductions
    dispatch arguments outputs dtensor sharded autograd library gradients backends jit
    view problem call operators masks config dtypes
""".split()  # noqa: SIM905


def imported_layers(path):
    package = path.relative_to(ROOT / "gpuscan").parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(package) + 1:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.split(".")[0] for name in names if name != "__version__")


def test_imports_point_down():
    for path in set((ROOT / "gpuscan").rglob("*.py")) - {ROOT / "gpuscan" / "__init__.py"}:
        own = path.relative_to(ROOT / "gpuscan").parts[0].removesuffix(".py")
        allowed = [] if own == "jit" else LAYERS[LAYERS.index(own) + 1 :]
        assert set(imported_layers(path)) <= set(allowed), path


def test_editors_see_every_lazy_name():
    tree = ast.parse((ROOT / "gpuscan" / "__init__.py").read_text())
    (typed,) = (node for node in tree.body if isinstance(node, ast.If))
    assert {alias.name for node in typed.body for alias in node.names} == set(gpuscan.__all__)
    assert all(getattr(gpuscan, name).__doc__ for name in gpuscan.__all__)
