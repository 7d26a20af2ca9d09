"""`ts.grad`, `ts.vmap` and their kin, on functions and through their loops and branches."""
