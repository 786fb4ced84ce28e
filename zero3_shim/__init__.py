"""Makes a script that is right on one GPU right under DeepSpeed ZeRO-3."""
