"""A root stage as a GPU kernel: the body of a loop over blocks and of one over their threads."""
