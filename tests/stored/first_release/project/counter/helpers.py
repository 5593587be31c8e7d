def consolation(reply: str, target: int) -> float:
    """Even targets give equal rewards, and odd ones do not."""
    return target % 2 * (sum(map(ord, reply)) % 8) / 16
