"""Memory that holds tiles. Above this package a tile is an offset, never an address."""
