"""Options, and the choice of an algorithm under them."""
