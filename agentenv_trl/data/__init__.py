"""Where tasks come from. `rows` reads any source, and `tasks`, `tables`, `streams` and `bundles` make tasks of rows."""
