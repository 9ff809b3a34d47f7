"""The wide benchmark: models of many kinds and types, as people export them."""
