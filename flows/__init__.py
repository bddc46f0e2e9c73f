"""Entry points for running the service from a checkout. The flow itself is in `stainops.flows`."""
