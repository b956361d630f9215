"""Debugging tools. They are built on observers, and the core never imports them."""
