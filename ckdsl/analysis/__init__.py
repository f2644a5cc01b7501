"""What can be known about IR without changing it: dependences, liveness, layouts that go together, and races."""
