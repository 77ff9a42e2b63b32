"""Time jaxmc against its peers at equal accuracy. Run it on an idle machine."""

import argparse
import importlib
import os
import subprocess
import sys

import jax

# The parts on the workflow run as a new user finds JAX, and the others in float64.
IN_FLOAT64 = ("solvers", "rank", "choice", "tuning", "studies", "features", "sweeps")
IN_FLOAT64 += ("toolkit", "scale")
PARTS = (*IN_FLOAT64, "tables", "imputation", "cold", "ratings", "fits")
PARTS += ("ranking", "losses")
# This one needs files that no package has: see panel_data.
PARTS += ("panels",) * ("JAXMC_PANELS" in os.environ)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    if only := parser.parse_args().only:
        jax.config.update("jax_enable_x64", only in IN_FLOAT64)
        importlib.import_module(f"benchmark_{only}").main()
    else:
        # Each part has its own process, and so its own devices and compilations.
        for part in PARTS:
            subprocess.run([sys.executable, __file__, "--only", part], check=True)
