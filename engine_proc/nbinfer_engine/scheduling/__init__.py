"""Which tokens run next, and where their cache lives. No tensors here."""
