"""All that knows what an array is. It lies below ``Tensor``."""
