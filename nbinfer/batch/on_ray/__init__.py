"""A batch on Ray Data. Importing any module here imports Ray."""
