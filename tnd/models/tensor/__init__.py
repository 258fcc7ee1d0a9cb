"""What all models of a tensor share: labelled parts that expand to it."""
