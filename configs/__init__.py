"""Reference configs, shipped as `zero3_shim.configs`."""
