"""Long-term memory: what is worth knowing next time. It belongs to a scope, and outlives the runs that use it."""
