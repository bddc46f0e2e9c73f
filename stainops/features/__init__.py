"""An encoder's features of tiles: `stainops embed` stores them, and `stainops audit` probes them.

Importing this package's modules does not load torch, except for `encoders.loading` and
`encoders.networks`.
"""
