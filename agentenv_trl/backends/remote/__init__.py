"""What the OpenEnv and A2E backends share: a server's address and credentials, and HTTP requests to it."""
