"""The four stages and the cluster that runs them."""
