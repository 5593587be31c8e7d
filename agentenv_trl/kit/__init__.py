"""Parts for a world's author: a judge, a simulated user, graders, and calls on the main thread."""
