"""`zero3-shim rehearse`: runs a small copy of a job under real ZeRO-3, on simulated devices."""
