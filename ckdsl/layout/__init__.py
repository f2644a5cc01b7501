"""Where each element of a tile lives: in which register of which lane, or at which shared address."""
