"""What is slow, how we know, and what to do. One module for each kind of finding."""
