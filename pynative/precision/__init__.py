"""The precision audit: which op breaks a function in 16 bits, and what to keep in float32.

The function runs once, unchanged. That is the *real run*. The audit repeats each op on *shadow*
values, to maintain other runs of the same program:

- the *reference run*, in which nothing has 16 bits;
- for each *fault*, such as an overflow, the reference run with only that fault injected.

A fault is absorbed, and dropped, once its run equals the reference run. A fault is harmful if its
run gives a wrong result. If no fault explains a wrong result, the audit reports the op whose
rounding lost the digits. A *gap* is a place where the audit cannot track a value.

Read ``auditor.py`` first, then ``shadow_call.py``. ``tools.py`` has the public functions. The
other tools are in ``tuning.py``, ``comparing/`` and ``sensitivity/``.
"""
