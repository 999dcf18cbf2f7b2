"""Who is to blame for a crash, and what follows from it."""
