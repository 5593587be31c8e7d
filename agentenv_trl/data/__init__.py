"""Where tasks come from: task files and bundles, with their access rules and the files that they bring."""
