"""The service as a checkout starts it. The flows themselves are in `stainops.flows`."""
