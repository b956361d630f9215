"""Other people's code on Tensors. SciPy reads its switch on import, so this runs as a script."""

import os

os.environ["SCIPY_ARRAY_API"] = "1"

import numpy as np
import scipy.fft
import scipy.special
import scipy.stats
import sklearn
from einops.array_api import rearrange, reduce, repeat
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

import pynative as pn

USES = {
    "softmax": lambda x, y: scipy.special.softmax(x, axis=1),
    "logsumexp": lambda x, y: scipy.special.logsumexp(x, axis=1),
    "zscore": lambda x, y: scipy.stats.zscore(x),
    "rfft": lambda x, y: scipy.fft.rfft(x),
    "PCA": lambda x, y: PCA(2, svd_solver="full").fit_transform(x),
    "PCA by eigh": lambda x, y: PCA(2, svd_solver="covariance_eigh").fit(x).transform(x),
    "Ridge": lambda x, y: Ridge(solver="svd").fit(x, y).predict(x),
    "StandardScaler": lambda x, y: StandardScaler().fit_transform(x),
    "rearrange": lambda x, y: rearrange(x, "(a b) c -> b (c a)", a=4),
    "reduce": lambda x, y: reduce(x, "(a b) c -> b c", "mean", a=4),
    "repeat": lambda x, y: repeat(y, "a -> b a", b=2),
}

sklearn.set_config(array_api_dispatch=True)
data = np.random.default_rng(0).normal(size=(40, 6))
for dtype, tolerance in (("float64", 1e-9), ("float32", 1e-4)):
    x, y = data[:, :5].astype(dtype), data[:, 5].astype(dtype)
    for name, use in USES.items():
        result, expected = use(pn.Tensor(x), pn.Tensor(y)), use(x, y)
        assert isinstance(result, pn.Tensor), name
        assert result.dtype.name == expected.dtype.name, name
        np.testing.assert_allclose(result.numpy(), expected, atol=tolerance, err_msg=name)
print(len(USES), "uses agree")
