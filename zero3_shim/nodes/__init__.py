"""Jobs on several nodes: the cluster check, and the supervision behind the launch scripts."""
