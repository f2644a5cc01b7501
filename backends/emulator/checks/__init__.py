"""The checks that find what right numbers cannot show: missing waits, LDS races and uninitialised values."""
