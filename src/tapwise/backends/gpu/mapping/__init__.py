"""Orders in which to visit arrays element by element. Copies, activations and binary operations share them."""
