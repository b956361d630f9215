from .arrays import floats

SAMPLES = {
    "softmax": [(floats(2, 3),), (floats(2, 3), {"axis": 0})],
    "layer_norm": [(floats(2, 3),), (floats(2, 3), floats(3), floats(3), {"eps": 1e-3})],
    "gelu": [(floats(2, 3),), (floats(3), {"approximate": "tanh"})],
    "linear": [(floats(2, 3), floats(4, 3)), (floats(2, 2, 3), floats(4, 3), floats(4))],
}
