"""Each op's contract: signature (the schema), docstring, argument checks and output allocation.

A fake reads metadata only, so the same function serves tracing and real tensors.
"""
