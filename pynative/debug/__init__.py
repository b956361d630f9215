"""Tools for seeing inside. They are built on observers, and the core never imports them."""
