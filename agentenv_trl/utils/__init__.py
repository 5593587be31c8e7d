"""Small tools that many folders share. None of them knows about episodes."""
