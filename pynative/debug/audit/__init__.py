"""The precision audit: which op breaks a function in 16 bits, and what to keep in float32.

The function runs once, as it would without us. Beside it, an observer keeps *shadows* of its
tensors by running each op again on other values:

- the wide shadow is the tensor as a float32 run would have it;
- for each fault, a shadow as a float32 run would have it with that one fault put in.

A fault whose shadow comes to equal the wide one has been absorbed, and is dropped. One whose shadow
still differs in the result is harmful.
"""
