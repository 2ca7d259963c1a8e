"""What each release wrote, in a folder named after its commit. Those files never change.

To pin a release, write programs that use what it added, and list them in PROGRAMS. Then, with that
release's `gpuscan` on the path, run `python -m tests.released tests/released/COMMIT`.
"""

from . import programs, programs_20aeee3

PROGRAMS = {"f09bba9": programs, "20aeee3": programs_20aeee3}
