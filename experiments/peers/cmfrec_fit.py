"""Usage: python cmfrec_fit.py FOLDER N_ROWS N_COLS LAMBDA RANK SWEEPS TYPE

Reads FOLDER/entries.bin, writes the factors beside it, and prints the seconds.
"""

import sys
import time
from pathlib import Path

import cmfrec
import numpy as np
import scipy.sparse

folder, n_rows, n_cols, lam, rank, sweeps, method = sys.argv[1:]
rows, cols, values = np.fromfile(Path(folder, "entries.bin")).reshape(3, -1)
cells = (rows.astype(int), cols.astype(int))
matrix = scipy.sparse.coo_matrix((values, cells), shape=(int(n_rows), int(n_cols)))
model = cmfrec.CMF(
    k=int(rank),
    lambda_=float(lam),
    niter=int(sweeps),
    use_cg=method == "cg",
    finalize_chol=False,
    center=False,
    user_bias=False,
    item_bias=False,
    use_float=False,
    precompute_for_predictions=False,
    # Its fastest setting on two cores: a second thread made it three times slower.
    nthreads=1,
    verbose=False,
)
start = time.perf_counter()
model.fit(matrix)
print(time.perf_counter() - start)
model.A_.tofile(Path(folder, "left.bin"))
model.B_.tofile(Path(folder, "right.bin"))
