"""Placement and precision of the tensors that DeepSpeed does not partition, or does not cast."""
