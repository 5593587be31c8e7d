"""`runner="ray"`: worlds run in a pool of Ray actors, where they can use many cores, crash, and be killed."""
