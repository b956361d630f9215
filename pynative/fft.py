"""The ``fft`` extension of the Array API standard."""

from ops import library as _library
from pynative.defining import function as _function

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

fft = _function(_library.fft.fft)
fftfreq = _function(_library.fft.fftfreq)
fftn = _function(_library.fft.fftn)
fftshift = _function(_library.fft.fftshift)
hfft = _function(_library.fft.hfft)
ifft = _function(_library.fft.ifft)
ifftn = _function(_library.fft.ifftn)
ifftshift = _function(_library.fft.ifftshift)
ihfft = _function(_library.fft.ihfft)
irfft = _function(_library.fft.irfft)
irfftn = _function(_library.fft.irfftn)
rfft = _function(_library.fft.rfft)
rfftfreq = _function(_library.fft.rfftfreq)
rfftn = _function(_library.fft.rfftn)
