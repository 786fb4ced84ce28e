"""`zero3-shim cluster`: checks that the nodes of a job agree and can talk."""
