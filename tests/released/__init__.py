"""What each release wrote, in a folder named after its commit. Those files never change.

To pin a release, check it out and run `python -m tests.released FOLDER`.
"""
