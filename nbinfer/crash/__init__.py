"""Evidence of crashes: gathering, explaining, storing and replaying it."""
