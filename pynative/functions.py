"""The built-in ops as functions: one line each, typed with the op's own signature."""

from ops import library as _library
from pynative.dispatch import function as _function

gelu = _function(_library.activations.gelu)
softmax = _function(_library.activations.softmax)

abs = _function(_library.arithmetic.abs)
add = _function(_library.arithmetic.add)
clip = _function(_library.arithmetic.clip)
divide = _function(_library.arithmetic.divide)
floor_divide = _function(_library.arithmetic.floor_divide)
maximum = _function(_library.arithmetic.maximum)
minimum = _function(_library.arithmetic.minimum)
multiply = _function(_library.arithmetic.multiply)
negative = _function(_library.arithmetic.negative)
positive = _function(_library.arithmetic.positive)
pow = _function(_library.arithmetic.pow)
remainder = _function(_library.arithmetic.remainder)
subtract = _function(_library.arithmetic.subtract)

bitwise_and = _function(_library.bitwise.bitwise_and)
bitwise_invert = _function(_library.bitwise.bitwise_invert)
bitwise_left_shift = _function(_library.bitwise.bitwise_left_shift)
bitwise_or = _function(_library.bitwise.bitwise_or)
bitwise_right_shift = _function(_library.bitwise.bitwise_right_shift)
bitwise_xor = _function(_library.bitwise.bitwise_xor)
logical_and = _function(_library.bitwise.logical_and)
logical_not = _function(_library.bitwise.logical_not)
logical_or = _function(_library.bitwise.logical_or)
logical_xor = _function(_library.bitwise.logical_xor)

equal = _function(_library.comparison.equal)
greater = _function(_library.comparison.greater)
greater_equal = _function(_library.comparison.greater_equal)
isfinite = _function(_library.comparison.isfinite)
isnan = _function(_library.comparison.isnan)
less = _function(_library.comparison.less)
less_equal = _function(_library.comparison.less_equal)
not_equal = _function(_library.comparison.not_equal)

asarray = _function(_library.conversion.asarray)
astype = _function(_library.conversion.astype)

arange = _function(_library.creation.arange)
full = _function(_library.creation.full)
ones = _function(_library.creation.ones)
zeros = _function(_library.creation.zeros)

from_format = _function(_library.formatting.from_format)
to_format = _function(_library.formatting.to_format)

assign = _function(_library.in_place.assign)

take = _function(_library.indexing.take)

concat = _function(_library.manipulation.concat)
permute_dims = _function(_library.manipulation.permute_dims)
reshape = _function(_library.manipulation.reshape)
split = _function(_library.manipulation.split)
stack = _function(_library.manipulation.stack)

layer_norm = _function(_library.normalization.layer_norm)

linear = _function(_library.products.linear)
matmul = _function(_library.products.matmul)

all = _function(_library.reductions.all)
any = _function(_library.reductions.any)
max = _function(_library.reductions.max)
mean = _function(_library.reductions.mean)
min = _function(_library.reductions.min)
sum = _function(_library.reductions.sum)
var = _function(_library.reductions.var)

argmax = _function(_library.searching.argmax)
where = _function(_library.searching.where)

top_k = _function(_library.sorting.top_k)

exp = _function(_library.transcendental.exp)
log = _function(_library.transcendental.log)
sqrt = _function(_library.transcendental.sqrt)
tanh = _function(_library.transcendental.tanh)
