"""LoRA: a frozen module, some of whose matrices each gain a trained product of two thin factors."""
