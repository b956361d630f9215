from .arrays import floats

SAMPLES = {
    **{
        f"fft.{name}": [(floats(2, 3),), (floats(3, 2), {"n": 5, "axis": 0, "norm": "ortho"})]
        for name in ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
    },
    **{
        f"fft.{name}": [
            (floats(2, 3),),
            (floats(2, 3, 2), {"s": (2, 5), "axes": (1, 0), "norm": "forward"}),
            (floats(2, 4), {"s": (3, -1), "axes": (0, 1)}),
        ]
        for name in ["fftn", "ifftn", "rfftn", "irfftn"]
    },
    **{f"fft.{name}": [(4,), (5, {"d": 0.5})] for name in ["fftfreq", "rfftfreq"]},
    **{
        f"fft.{name}": [(floats(2, 3),), (floats(2, 3), {"axes": 1})]
        for name in ["fftshift", "ifftshift"]
    },
}
