"""Python values as stored bytes and back, their digests, and errors as data.

A value becomes a *tree* of plain JSON, in which anything that JSON would not bring back exactly is an object whose
"$" names its form. A tree becomes a *blob* for the store.
"""
