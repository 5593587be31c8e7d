"""Playing episodes: where they come from, the one loop that plays them, and the policies that it asks."""
