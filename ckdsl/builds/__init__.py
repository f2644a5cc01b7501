"""What a build is, how it is saved, and the cache that holds it."""
