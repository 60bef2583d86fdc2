"""How and where steps run: the live state, compiled programs and devices."""
