"""The functions and classes that users call. They put the other packages together."""
