"""The store: whole transactions over hand-written SQL.

A unit of work is a function of a `Transaction`. It may be run more than once, and may share its commit with others.
"""
