"""What one step computes, as pure functions of a state and a batch."""
