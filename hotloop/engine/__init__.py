"""The runtime behind `LLM` and `Batcher`. docs/engine.md follows one request through it."""
