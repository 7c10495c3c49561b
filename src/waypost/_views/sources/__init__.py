"""The systems of record that can be captured, each in a module that is imported only when it is used."""
