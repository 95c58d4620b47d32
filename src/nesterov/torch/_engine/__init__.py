"""Takes a step on torch tensors, for any rule. It knows no optimizer class and none of a rule's state by name."""
