"""Copies of one model on several GPUs or machines, through Ray, for `serve` and `batch`.

All but `cluster` and `routing` import Ray, so import them only once a `Cluster` is open.
"""
