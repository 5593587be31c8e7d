"""Worlds that live elsewhere: on a server, in a fleet, in a Ray actor or in a plain TRL class."""
