#!/bin/sh
# Build the wheel into dist/. Install it, and then the committed source by its git URL,
# each into a new environment outside the checkout, and run both commands there.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
mkdir "$away/work"
cd "$away/work"
uv=$checkout/.venv/bin/uv
# The second environment compiles the same programs as the first.
export JAX_COMPILATION_CACHE_DIR="$away/compiled"

# setuptools would pack whatever an earlier build left here.
rm -rf "$checkout/build/lib" "$checkout/dist"
"$uv" build --quiet --wheel --out-dir "$checkout/dist" "$checkout"

for source in "$checkout"/dist/jaxmc-*.whl "git+file://$checkout"; do
    rm -rf ./*
    "${PYTHON:-python3}" -m venv --without-pip env
    "$uv" pip install --quiet --python env "$source"
    test -f env/lib/python3*/site-packages/jaxmc/py.typed

    # A multiplication table without its 5 x 4.
    env/bin/python - > table.csv <<'END'
print("name,a,b,c,d,e,f")
for i in range(1, 13):
    print(f"row {i}", *("" if (i, j) == (5, 4) else i * j for j in range(1, 7)), sep=",")
END
    env/bin/jaxmc complete table.csv -o filled.csv --quiet
    grep -E '^row 5,5,10,15,(19\.9|20(\.0|,))' filled.csv

    env/bin/jaxmc sweep --size 20 --ranks 1 --rates 0.1,64 --trials 4 -o runs
    env/bin/python -c "
from jaxmc import sweeps
assert sweeps.summarize(sweeps.load('runs')).recovered.tolist() == [0, 4]"
done
