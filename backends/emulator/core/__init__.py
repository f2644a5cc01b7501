"""The machine's state and vocabulary, on which instructions and checks are built."""
