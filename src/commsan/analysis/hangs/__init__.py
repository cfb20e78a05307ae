"""The wait-for graph, and the roots of a hang in it."""
