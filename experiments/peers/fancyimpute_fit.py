"""Usage: python fancyimpute_fit.py FILE.npy

Fills the table in place with SoftImpute's defaults, and prints the seconds.
"""

import sys
import time
import warnings

import fancyimpute
import numpy as np

warnings.simplefilter("ignore", FutureWarning)
table = np.load(sys.argv[1])
start = time.perf_counter()
filled = fancyimpute.SoftImpute(verbose=False).fit_transform(table)
print(time.perf_counter() - start)
np.save(sys.argv[1], filled)
