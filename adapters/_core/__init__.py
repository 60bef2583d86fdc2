"""The contract, and the few tools that every other layer shares."""
