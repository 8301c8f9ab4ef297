"""Playing one episode: the loop, its session, the pool behind it, and contexts of written text."""
