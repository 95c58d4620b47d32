"""Steps on sparse gradients, at a cost that follows the rows that they name."""
