"""The one layer of flash-attn that callers of its attention usually import too."""
