"""Users' own templates: what `gpuscan.jit` exports."""
