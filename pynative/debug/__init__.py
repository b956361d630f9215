"""Debugging tools. Most of them are interceptors, and the core never imports them."""
