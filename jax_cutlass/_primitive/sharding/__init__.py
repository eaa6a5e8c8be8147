"""How a call is divided among devices."""
