"""Published models and fresh exports, compiled as they are. Each family is a module with a table `MODELS`."""
