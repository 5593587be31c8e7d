"""Everything that knows about TRL. Importing this package loads neither TRL nor torch."""
