"""How data moves and when: staging, pipelining, waits, barriers and the packing of shared memory."""
