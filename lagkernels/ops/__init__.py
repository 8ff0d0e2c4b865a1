"""The autograd ops: one package each, on a shared dispatcher."""
