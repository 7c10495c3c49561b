"""Values of other libraries. No library is imported here: one that has made a value or a class is already loaded."""
