"""Time jaxmc against its peers at equal accuracy. Run it on an idle machine."""

import argparse
import importlib

import jax

PARTS = ("solvers", "tuning")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    jax.config.update("jax_enable_x64", True)
    for part in [only] if only else PARTS:
        importlib.import_module(f"benchmark_{part}").main()
