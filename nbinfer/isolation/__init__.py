"""Running any cell or function in a throwaway process."""
