"""Arrays that read one box at a time, their chunks, and joining them."""
