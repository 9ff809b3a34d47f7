"""The `verify-memory` pass: whether a finished program is safe, whichever passes made it."""
