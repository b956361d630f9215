"""The precision audit: which op breaks a function in 16 bits, and what to keep in float32.

The function runs once, as it would without us. Beside it, an observer runs each op again, to keep
up other runs of the same program:

- the *wide* run, in which nothing has 16 bits, and whose values are the true ones;
- for each *fault*, such as an overflow, the wide run with that one fault put in.

A fault whose run comes to equal the wide one has been absorbed, and is dropped. One whose run is
still wrong in the result is harmful. A wrong result that no fault explains comes from rounding,
and the op that lost the digits is blamed. Where a value cannot be followed, there is a *gap*.

Read ``auditor.py`` first, then ``step.py``.
"""
