"""Loading under ZeRO-3: the checked load behind `from_pretrained`, and repair after a stock load."""
