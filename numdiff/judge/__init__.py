"""From measurements and a policy to findings. Nothing here prints."""
