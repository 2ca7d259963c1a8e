"""Real child processes that import this checkout."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def start(*arguments, cwd=None, python=sys.executable, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)} | {
        k: str(v) for k, v in variables.items()
    }
    return subprocess.Popen(
        [python, *map(str, arguments)],
        env=environment,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, code=0):
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == code, stdout + stderr
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def start_python(script, **options):
    return start("-c", textwrap.dedent(script), **options)


def run_python(script, **options):
    return finish(start_python(script, **options))


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path
