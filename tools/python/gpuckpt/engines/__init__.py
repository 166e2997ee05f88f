"""Plugins that let `gpuckpt suspend --discard` drop an inference engine's KV cache.

Each engine finds its plugin through an entry point of the wheel.
"""
