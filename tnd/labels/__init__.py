"""Takes the labels off an input, and finds labels along a dim."""
