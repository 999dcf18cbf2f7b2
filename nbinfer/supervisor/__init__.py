"""The process between notebook and engine: it tokenizes, keeps the journal, and outlives the engine's crashes."""
