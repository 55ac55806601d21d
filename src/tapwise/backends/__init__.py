"""The algorithms, and the interface between them and the engine."""
