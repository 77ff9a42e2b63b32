#!/bin/sh
# Install the benchmark's peers under .peers/, in environments of their own.
# Needs micromamba and a C compiler; cmfrec builds for several minutes.
set -eu
cd "$(dirname "$0")/../.."

if ! command -v micromamba >/dev/null; then
    echo "R's softImpute comes from conda-forge: install micromamba first." >&2
    exit 1
fi
[ -x .peers/r/bin/Rscript ] ||
    micromamba create --yes --quiet --prefix "$PWD/.peers/r" \
        --override-channels --channel conda-forge r-softimpute

# The Jester ratings come with the R package recommenderlab, whose code is not needed.
[ -s .peers/jester.csv ] || {
    micromamba create --yes --quiet --no-deps --prefix "$PWD/.peers/jester" \
        --override-channels --channel conda-forge r-recommenderlab
    .peers/r/bin/Rscript -e '
        load(Sys.glob(".peers/jester/lib/R/library/recommenderlab/data/Jester5k.*"))
        m <- attr(Jester5k, "data")
        jokes <- rep(seq_len(length(m@p) - 1), diff(m@p))
        write.csv(data.frame(u = m@i, i = jokes, r = round(m@x, 2)),
                  ".peers/jester.csv", row.names = FALSE)'
}

# cmfrec 3.5.1 needs NumPy 1, and imports threadpoolctl without declaring it.
"${PYTHON:-python3}" -m venv .peers/python
.peers/python/bin/python -m pip install --quiet \
    "numpy<2" "pandas<3" "scipy<1.16" threadpoolctl cmfrec==3.5.1

# fancyimpute 0.7.0 needs an older scikit-learn.
"${PYTHON:-python3}" -m venv .peers/fancyimpute
.peers/fancyimpute/bin/python -m pip install --quiet "scikit-learn<1.8" fancyimpute==0.7.0

# myFM imports pkg_resources, which later setuptools dropped.
"${PYTHON:-python3}" -m venv .peers/ratings
.peers/ratings/bin/python -m pip install --quiet \
    "setuptools<81" pandas myfm==0.4.0 scikit-surprise==1.1.5

"${PYTHON:-python3}" -m venv .peers/panels
.peers/panels/bin/python -m pip install --quiet diff-diff==3.13.0
