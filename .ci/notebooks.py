"""Usage: python .ci/notebooks.py FOLDER [NOTEBOOK ...]

Executes the notebooks into FOLDER. With `notebooks` as that, it renews their outputs.
"""

import sys
import time
from pathlib import Path

import nbclient
import nbformat

folder, *chosen = map(Path, sys.argv[1:])
folder.mkdir(parents=True, exist_ok=True)
for path in chosen or sorted(Path("notebooks").glob("*.ipynb")):
    notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
    nbclient.execute(notebook, cwd=folder, timeout=900, record_timing=False)
    nbformat.write(notebook, folder / path.name)
    print(f"{path}: {time.perf_counter() - start:.0f} s", flush=True)
