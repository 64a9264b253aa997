"""What the user asked for: limits, waivers and release requirements, and the file that holds them."""
