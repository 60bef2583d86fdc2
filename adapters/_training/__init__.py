"""Pure steps, how they are compiled and placed, and the loops that run them."""
