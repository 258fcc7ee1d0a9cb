"""Learns a vector for each index, and a network that predicts a cell from its vectors."""
