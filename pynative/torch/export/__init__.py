"""``custom_op``: one of our ops as a ``torch.library`` op.

``schema.py`` gives the op its signature in torch's terms, ``kernels.py`` runs it on real and on
fake tensors, ``autograd.py`` differentiates it, and ``library.py`` registers all of that.
"""
