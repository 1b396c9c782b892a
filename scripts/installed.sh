#!/usr/bin/env bash
# Installs the committed tree in fresh environments, as users do, and detects there with no compiler on the path.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
export BESRA_CACHE_DIR=$PWD/cache
cp "$root/examples/pedestrians.jpg" .

count_people() { PATH=$PWD/$1/bin "$1/bin/besra" detect pedestrians.jpg 2>/dev/null | grep -c '^person'; }

python3 -m venv git && git/bin/pip install --quiet "git+file://$root"
count_people git
(git/bin/besra detect clip.mp4 2>&1 || true) | grep "pip install"
git/bin/python -c "import importlib.resources as r; assert (r.files('besra') / 'py.typed').is_file()"

git/bin/pip wheel --quiet --no-deps "git+file://$root"
python3 -m venv wheel && wheel/bin/pip install --quiet besra-*.whl 'opencv-python-headless>=5' numba
count_people wheel
wheel/bin/python -c "
import besra, cv2, numba
double = numba.njit(lambda x: 2 * x)
print(double(1), len(besra.Detector()(cv2.imread('pedestrians.jpg'))), numba.njit(lambda x: x + 1)(2))"
