"""Two hosts on one Linux machine, for scripts/multinode_local.sh and the tests."""
