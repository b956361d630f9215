"""Record the calls that scikit-learn's PCA makes, without changing a line of it.

pip install -e ".[examples]"
python examples/record_pca.py [calls.html] [calls.json]
"""

import os
import sys

# SciPy reads this once, when it is imported, and scikit-learn imports it.
os.environ["SCIPY_ARRAY_API"] = "1"

import numpy as np

import pynative as pn

try:
    import sklearn
    from sklearn.datasets import load_iris
    from sklearn.decomposition import PCA
except ImportError as error:
    sys.exit(f'{error}\nThis example needs the "examples" extra: pip install -e ".[examples]"')


def main() -> None:
    flowers = pn.asarray(load_iris().data.astype(np.float32))
    pca = PCA(n_components=2, svd_solver="full")
    with sklearn.config_context(array_api_dispatch=True), pn.record() as calls:
        with pn.scope("fit"):
            pca.fit(flowers)
        with pn.scope("transform"):
            points = pca.transform(flowers)

    for scope in ("fit", "transform"):
        print(f"PCA.{scope}", calls.filter(scope=scope), sep="\n", end="\n\n")
    print(f"The result is a {type(points).__name__} of {points.dtype}, with shape {points.shape}.")
    first, second = pca.explained_variance_ratio_
    print(f"Its two components explain {first:.1%} and {second:.1%} of the variance.")
    for path in sys.argv[1:]:
        calls.save(path)


if __name__ == "__main__":
    main()
